{{/* Takes a list of the root and a component. */}}
{{- define "warmlane.labels" -}}
{{- dict "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/name" "warmlane" "app.kubernetes.io/component" (last .) | toJson -}}
{{- end -}}

{{/* Takes a user id. */}}
{{- define "warmlane.restricted" -}}
runAsNonRoot: true
runAsUser: {{ . }}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* Takes a list of the root, a component that asks for no key, and its port. */}}
{{- define "warmlane.onlyFromRouters" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ (first .).Release.Name }}-{{ index . 1 }}
spec:
  podSelector:
    matchLabels: {{ include "warmlane.labels" (initial .) }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ include "warmlane.labels" (list (first .) "router") }}
      ports:
        - port: {{ last . }}
{{- end -}}
