{{- if .Values.disruptionBudget.enabled }}
# A pair is drained one pod at a time. A single server may be drained too, since jobs outlast its restart.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "rdzv.name" . }}
  labels: {{- include "rdzv.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rdzv.selector" . | nindent 6 }}
{{- end }}
