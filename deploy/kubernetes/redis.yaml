# What the router's replicas talk through. They serve on without it, so it is one pod with no disk.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmlane-redis
spec:
  replicas: 1
  # Two at once would split the replicas between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: warmlane-redis}
  template:
    metadata:
      labels: {app: warmlane-redis}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: redis:7.2
          command: [redis-server, --save, "", --protected-mode, "no", --maxmemory, 768mb]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 999
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: warmlane-redis
spec:
  selector: {app: warmlane-redis}
  ports:
    - {name: redis, port: 6379}
---
# It has no password, so only the routers may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmlane-redis
spec:
  podSelector:
    matchLabels: {app: warmlane-redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: warmlane}
      ports:
        - port: 6379
