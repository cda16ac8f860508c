apiVersion: v1
kind: Service
metadata:
  name: {{ include "rdzv.name" . }}-pods
  labels: {{- include "rdzv.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A server tells its clients itself when it is not active, sooner than DNS could.
  publishNotReadyAddresses: true
  selector: {{- include "rdzv.selector" . | nindent 4 }}
  ports:
    - {name: rdzv, port: 29400, targetPort: rdzv}
    - {name: http, port: 29401, targetPort: http}
{{- if not .Values.etcd.endpoints }}
---
# An address that outlives the pod, so that no client waits for DNS after a restart.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rdzv.name" . }}
  labels: {{- include "rdzv.labels" . | nindent 4 }}
spec:
  # A restarted server's leases run from its start, not from its first probe.
  publishNotReadyAddresses: true
  selector: {{- include "rdzv.selector" . | nindent 4 }}
  ports:
    - {name: rdzv, port: 29400, targetPort: rdzv}
    - {name: http, port: 29401, targetPort: http}
{{- end }}
