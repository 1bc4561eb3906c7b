# Prometheus alert rules. Name this file under rule_files. docs/monitoring.md says what to do about each alert.
groups:
  - name: sageserve-model
    rules:
      - alert: SageServeScoreDrift
        expr: |
          max by (job, model_version, method, score) (
            sageserve_score_drift and ignoring (score) sageserve_score_sample_size >= 200
          ) > 0.25
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The scores of model version {{ $labels.model_version }} have drifted from training."
          description: Run `sageserve drift` to see which columns changed, and evaluate the model on recent labels.
      # A date column moves past its training range as time passes, so the column alerts leave dates out.
      - alert: SageServeColumnDrift
        expr: |
          max by (job, model_version, kind, column) (
            sageserve_column_drift{type!="date"} and ignoring (column, type) sageserve_column_sample_size >= 200
          ) > 0.25
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The column {{ $labels.column }} has drifted from the training data of version {{ $labels.model_version }}."
          description: Check its source for a changed unit or meaning. If the change is real, retrain.
      - alert: SageServeMissingValues
        expr: |
          max by (job, model_version, kind, column) (
            sageserve_column_missing_ratio - sageserve_column_training_missing_ratio
            and ignoring (column, type) sageserve_column_sample_size >= 200
          ) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The column {{ $labels.column }} is missing more often than in training."
          description: A caller or a load has probably stopped providing it.
      - alert: SageServeUnseenValues
        expr: |
          max by (job, model_version, kind, column) (
            sageserve_column_unseen_ratio{type!="date"} - sageserve_column_training_unseen_ratio
            and ignoring (column, type) sageserve_column_sample_size >= 200
          ) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The column {{ $labels.column }} has values that version {{ $labels.model_version }} was not trained on."
          description: Check for a changed spelling or unit. If the values are new, retrain.
  - name: sageserve-service
    rules:
      - alert: SageServeErrors
        expr: |
          sum by (job) (rate(sageserve_call_seconds_count{status=~"INTERNAL|UNAVAILABLE|DATA_LOSS|DEADLINE_EXCEEDED"}[5m]))
          / sum by (job) (rate(sageserve_call_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of calls fail in the server or its store.
          description: The server's log gives the cause.
      - alert: SageServeOverloaded
        expr: sum by (job) (rate(sageserve_call_seconds_count{status="RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls are refused because a queue or the store is full.
          description: Add workers or servers, or give the store more memory.
      - alert: SageServeSlowReads
        expr: |
          histogram_quantile(0.99,
            sum by (job, method, le) (rate(sageserve_call_seconds_bucket{method=~"Embed|Predict|Search"}[5m]))
          ) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The 99th percentile of {{ $labels.method }} is over half a second."
          description: Check the cache hit ratio and the store's latency.
      - alert: SageServeStaleCache
        expr: sageserve_log_lag_seconds > 10
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the store's change log."
          description: Check the store, and the network between the two.
      - alert: SageServeMixedModelVersions
        expr: max by (job) (sageserve_model_version) != min by (job) (sageserve_model_version)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Servers serve different model versions.
          description: A server has refused the promoted version. Its log says why.
