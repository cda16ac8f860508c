{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "rdzv.name" . }}
  labels: {{- include "rdzv.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "rdzv.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with no peers would let in everyone, so an empty list gets no rule.
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - ports: [{port: rdzv}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with .Values.networkPolicy.monitors }}
    - ports: [{port: http}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
