{{- $labels := include "warmlane.labels" (list . "router") }}
{{- $router := .Values.router }}
{{- $selector := .Values.discovery.selector }}
{{- if .Values.workers.enabled }}
{{- $selector = include "warmlane.labels" (list . "workers") | fromJson }}
{{- else if not $selector }}
{{- fail "set discovery.selector to your workers' labels, or set workers.enabled" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ $router.replicas }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "29000"
    spec:
      serviceAccountName: {{ .Release.Name }}
      enableServiceLinks: false
      # The sleep below and the shutdown, with a little to spare.
      terminationGracePeriodSeconds: {{ add $router.shutdownTimeoutSecs 20 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $labels }}
      containers:
        - name: warmlane
          image: "{{ $router.image.repository }}:{{ $router.image.tag | default .Chart.AppVersion }}"
          command: [/usr/local/bin/warmlane, serve]
          args:
            - --service-discovery
            {{- range $key, $value := $selector }}
            - "--selector={{ $key }}={{ $value }}"
            {{- end }}
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port={{ .Values.discovery.port }}
            - --discovery-interval-secs={{ .Values.discovery.intervalSecs }}
            - "--host={{ $router.host }}"
            - "--prometheus-host={{ $router.host }}"
            - --threads={{ $router.threads }}
            - --max-buffered-bytes={{ $router.maxBufferedBytes | int64 }}
            - --shutdown-timeout-secs={{ $router.shutdownTimeoutSecs }}
            {{- range $flag, $value := dict "--log-format" "json" "--access-log" "-" }}
            {{- if not (contains $flag (join " " $router.extraArgs)) }}
            - {{ $flag }}={{ $value }}
            {{- end }}
            {{- end }}
            {{- range $router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- with .Values.redis.url | default (ternary (printf "redis://%s-redis:6379" .Release.Name) "" .Values.redis.enabled) }}
            - name: WARMLANE_REDIS_URL
              value: {{ quote . }}
            {{- end }}
            - name: WARMLANE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote $router.secret }}, key: admin-token}
            - name: WARMLANE_CLIENT_API_KEYS
              valueFrom:
                secretKeyRef: {name: {{ quote $router.secret }}, key: client-api-keys}
            - name: WARMLANE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote $router.secret }}, key: api-key, optional: true}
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
          resources: {{ toJson $router.resources }}
          securityContext:
            {{- include "warmlane.restricted" 65532 | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ $labels }}
