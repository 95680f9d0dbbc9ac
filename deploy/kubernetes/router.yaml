# Router replicas, which find the workers by DNS and share what they know through Redis.
# Build the image from deploy/Dockerfile, and make the secret first:
#   kubectl create secret generic warmlane --from-literal=admin-token=... --from-literal=client-api-keys=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmlane
spec:
  replicas: 2
  selector:
    matchLabels: {app: warmlane}
  template:
    metadata:
      labels: {app: warmlane}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "29000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The sleep below and --shutdown-timeout-secs, with a little to spare.
      terminationGracePeriodSeconds: 320
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: warmlane}
      containers:
        - name: warmlane
          image: warmlane:0.2.0
          command: [/usr/local/bin/warmlane, serve]
          args:
            - --worker-dns=http://vllm-workers:8000
            # On an IPv6-only cluster, use :: for both.
            - --host=0.0.0.0
            - --prometheus-host=0.0.0.0
            - --threads=2
            - --max-buffered-bytes=1073741824
            - --shutdown-timeout-secs=300
            - --log-format=json
          env:
            - name: WARMLANE_REDIS_URL
              value: redis://warmlane-redis:6379
            - name: WARMLANE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: warmlane, key: admin-token}
            - name: WARMLANE_CLIENT_API_KEYS
              valueFrom:
                secretKeyRef: {name: warmlane, key: client-api-keys}
          ports:
            - {name: http, containerPort: 30000}
            - {name: metrics, containerPort: 29000}
          # The ports answer only after the first look-up and the first probes.
          startupProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /liveness, port: http}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
          lifecycle:
            # SIGTERM refuses new requests at once, so the Service must stop sending them first.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: warmlane
spec:
  selector: {app: warmlane}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmlane
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: warmlane}
