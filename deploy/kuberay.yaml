# A KubeRay job that trains on a stored graph and then exports its vectors. KubeRay deletes the cluster afterwards.
# Needs the KubeRay operator, an image built with `docker build --build-arg EXTRAS="[train,ray]" .`, a volume claim
# that holds labels.csv and the models, and a secret with the store's URL and the credentials for the output:
#   kubectl create secret generic sageserve-ray --from-literal=SAGESERVE_STORE=redis+cluster://... \
#       --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: sageserve}
spec:
  entrypoint: >-
    bash -c 'sageserve train /models/labels.csv --from-store --ray auto --workers 2
    && sageserve export s3://example-bucket/vectors --ray auto'
  submissionMode: HTTPMode
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      # The head runs the driver, and no tasks.
      rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0}
      template:
        metadata: &labels {labels: {app.kubernetes.io/part-of: sageserve-ray}}
        spec:
          # Or a Service named sageserve would set SAGESERVE_PORT to a URL.
          enableServiceLinks: false
          automountServiceAccountToken: false
          securityContext: &pod-security {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
          containers:
            - name: head
              image: &image registry.example/sageserve:0.3.0-ray
              envFrom: &secrets [{secretRef: {name: sageserve-ray}}]
              env: &variables
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
                - {name: NO_GCE_CHECK, value: "true"}
              resources: &resources
                requests: {cpu: "1", memory: 8Gi}
                limits: {cpu: "1", memory: 8Gi}
              securityContext: &container-security {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              # Only the driver reads the labels and the models.
              volumeMounts: [{name: models, mountPath: /models}]
          volumes:
            - {name: models, persistentVolumeClaim: {claimName: sageserve-models}}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *labels
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            securityContext: *pod-security
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                env: *variables
                resources: *resources
                securityContext: *container-security
---
# TensorFlow's ports have no authentication, so only these pods may reach each other, and the operator the job server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: sageserve-ray}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/part-of: sageserve-ray}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/part-of: sageserve-ray}}
    - from:
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/name: kuberay-operator}}
      ports: [{port: 8265}]
