{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling }}
{{- $own := .Values.workers.enabled }}
{{- $pool := $scaling.pool | default (ternary .Values.workers.model "" $own) | required "set autoscaling.pool to your workers' model" }}
{{- /* Routers that share each count the traffic of all. */}}
{{- $combine := ternary "max" "sum" (or .Values.redis.enabled (not (empty .Values.redis.url))) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .Release.Name }}-workers
spec:
  scaleTargetRef:
    name: {{ ternary (printf "%s-workers" .Release.Name) $scaling.deployment $own | required "set autoscaling.deployment to your workers' Deployment" }}
  minReplicaCount: {{ $scaling.minWorkers }}
  maxReplicaCount: {{ $scaling.maxWorkers }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # The gauge falls slowly already.
        scaleDown: {stabilizationWindowSeconds: 60}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "set autoscaling.prometheusUrl" $scaling.prometheusUrl | quote }}
        query: {{ printf "%s(warmlane_workers_wanted{namespace=%q, pool=%q, role!=\"prefill\"})" $combine .Release.Namespace $pool | quote }}
        threshold: {{ quote $scaling.workersPerPod }}
        # With no router to scrape, the fleet keeps its size.
        ignoreNullValues: "false"
{{- end }}
