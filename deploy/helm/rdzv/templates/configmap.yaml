# Jobs read the endpoint from here, so that they are the same for one server and for a pair.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rdzv.name" . }}
  labels: {{- include "rdzv.labels" . | nindent 4 }}
data:
  endpoint: {{ include "rdzv.endpoint" . | quote }}
