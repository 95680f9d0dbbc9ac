{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels: {{ include "warmlane.labels" (list . "router") }}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
{{- end }}
