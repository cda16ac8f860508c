{{- if not .Values.token.existingSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "rdzv.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "rdzv.name" . }}
  labels: {{- include "rdzv.labels" . | nindent 4 }}
data:
  # A new token would end every job, so an upgrade keeps the old one.
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $earlier | quote }}
{{- end }}
