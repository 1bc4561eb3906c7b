# Needs an image built from the Dockerfile, a volume claim that holds the models, and a secret:
#   kubectl create secret generic sageserve --from-literal=SAGESERVE_STORE=redis://... \
#       --from-literal=SAGESERVE_READ_TOKEN=... --from-literal=SAGESERVE_WRITE_TOKEN=...
# --insecure takes tokens without TLS, which is for a mesh that encrypts traffic between pods. Otherwise give
# --tls-cert and --tls-key in its place, and use tcpSocket probes, since the kubelet's gRPC probes do not speak TLS.
apiVersion: apps/v1
kind: Deployment
metadata: {name: sageserve}
spec:
  replicas: 2
  selector: {matchLabels: {app: sageserve}}
  template:
    metadata:
      labels: {app: sageserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # Or the Service below would set SAGESERVE_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: server
          image: registry.example/sageserve:0.3.0
          args: [serve, --host, 0.0.0.0, --insecure, --metrics-host, 0.0.0.0, --metrics-port, "9090", --log-format, json]
          envFrom: [{secretRef: {name: sageserve}}]
          env: [{name: NUMBA_CACHE_DIR, value: /tmp/kernels}]
          ports: [{name: grpc, containerPort: 50051}, {name: metrics, containerPort: 9090}]
          resources:
            requests: {cpu: "1", memory: 4Gi}
            # The cache sizes itself by this limit.
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /tmp}
          # A new pod compiles its kernels first.
          startupProbe: {grpc: {port: 50051, service: liveness}, periodSeconds: 2, failureThreshold: 90}
          # Liveness ignores the store, since a restart would not mend it.
          livenessProbe: {grpc: {port: 50051, service: liveness}, periodSeconds: 10, timeoutSeconds: 5}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 2}
          # Lets clients learn that the pod is going before it stops listening.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: sageserve-models, readOnly: true}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: sageserve}
spec:
  # Headless, so that clients see every pod's address and balance over them.
  clusterIP: None
  selector: {app: sageserve}
  ports: [{name: grpc, port: 50051}]
