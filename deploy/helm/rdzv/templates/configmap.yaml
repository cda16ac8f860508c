# Jobs read the endpoint from here, so that they are the same for one server and for a pair.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rdzv.name" . }}
  labels: {{- include "rdzv.labels" . | nindent 4 }}
data:
  endpoint: {{ include "rdzv.endpoint" . | quote }}
  {{- with .Values.tls.ca }}
  ca.crt: {{ quote . }}
  # The value of RDZV_TLS_CA, in a pod that mounts this ConfigMap there. Without the key, the pod uses no TLS.
  caFile: /rdzv-server/ca.crt
  {{- end }}
