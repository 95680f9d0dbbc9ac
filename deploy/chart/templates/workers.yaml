{{- if .Values.workers.enabled }}
{{- $labels := include "warmlane.labels" (list . "workers") }}
{{- $workers := .Values.workers }}
{{- $sleep := addf (mulf 2 .Values.discovery.intervalSecs) 6 | ceil | int }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-workers
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $workers.replicas }}
  {{- end }}
  # A surge would need a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      automountServiceAccountToken: false
      # A service's variables can be taken for vLLM's own, as VLLM_PORT is.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $sleep 310 }}
      containers:
        - name: vllm
          image: {{ $workers.image }}
          command: [vllm, serve, {{ quote $workers.model }}]
          args:
            - --port={{ .Values.discovery.port }}
            - --tensor-parallel-size={{ $workers.gpus }}
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            # Without it, SIGTERM abandons the requests that are running.
            - --shutdown-timeout=300
            {{- range $workers.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson $workers.env }}
          ports:
            - {name: http, containerPort: {{ .Values.discovery.port }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # Longer than two look-ups, so that even a router whose watch has failed drains it first.
            preStop:
              sleep: {seconds: {{ $sleep }}}
          resources:
            limits: {nvidia.com/gpu: {{ $workers.gpus }}}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-workers
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ $labels }}
---
{{ include "warmlane.onlyFromRouters" (list . "workers" .Values.discovery.port) }}
{{- end }}
