{{/* Short enough for the suffixes that a StatefulSet adds to its pods' labels. */}}
{{- define "rdzv.name" -}}
{{ .Release.Name | trunc 45 | trimSuffix "-" }}-server
{{- end }}

{{- define "rdzv.selector" -}}
app.kubernetes.io/name: rdzv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rdzv.labels" -}}
{{ include "rdzv.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rdzv.tokenSecret" -}}
{{ .Values.token.existingSecret | default (include "rdzv.name" .) }}
{{- end }}

{{/* Clients of a pair list both pods, and find the active one themselves. */}}
{{- define "rdzv.endpoint" -}}
{{- $name := include "rdzv.name" . }}
{{- if .Values.etcd.endpoints }}
{{- $domain := printf "%s-pods.%s.svc" $name .Release.Namespace }}
{{- printf "%s-0.%s:29400,%s-1.%s:29400" $name $domain $name $domain }}
{{- else }}
{{- printf "%s.%s.svc:29400" $name .Release.Namespace }}
{{- end }}
{{- end }}
