{{- if and .Values.redis.enabled (not .Values.redis.url) }}
{{- $labels := include "warmlane.labels" (list . "redis") }}
# The routers serve on without it, so it is one Pod with no disk.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-redis
spec:
  replicas: 1
  # Two at once would split the routers between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          command: [redis-server, --save, "", --protected-mode, "no", --maxmemory, 768mb]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            {{- include "warmlane.restricted" 999 | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-redis
spec:
  selector: {{ $labels }}
  ports:
    - {name: redis, port: 6379}
---
{{ include "warmlane.onlyFromRouters" (list . "redis" 6379) }}
{{- end }}
