{{- $pair := not (empty .Values.etcd.endpoints) }}
{{- range list "tlsSecret" "caSecret" "authSecret" }}
{{- if and (get $.Values.etcd .) (not $pair) }}
{{- fail (printf "etcd.%s needs etcd.endpoints" .) }}
{{- end }}
{{- end }}
{{- if and .Values.etcd.tlsSecret .Values.etcd.caSecret }}
{{- fail "etcd.tlsSecret and etcd.caSecret both hold ca.crt: choose one" }}
{{- end }}
{{- range list "ca" "clientCaSecret" }}
{{- if and (get $.Values.tls .) (not $.Values.tls.secret) }}
{{- fail (printf "tls.%s needs tls.secret" .) }}
{{- end }}
{{- end }}
{{- if and .Values.tls.secret (not (contains "CERTIFICATE-----" .Values.tls.ca)) }}
{{- fail "tls.secret needs tls.ca, the certificate that clients are to trust: add --set-file tls.ca=ca.crt" }}
{{- end }}
{{- if contains "PRIVATE KEY" .Values.tls.ca }}
{{- fail "tls.ca goes into a ConfigMap, so it must hold no private key" }}
{{- end }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.secret) }}
{{- $etcdFiles := .Values.etcd.tlsSecret | default .Values.etcd.caSecret }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "rdzv.name" . }}
  labels: {{- include "rdzv.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "rdzv.name" . }}-pods
  replicas: {{ ternary 2 1 $pair }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "rdzv.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rdzv.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if $pair }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "rdzv.selector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: server
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [rdzv-server]
          args:
            - {{ print "--host=" .Values.server.host | quote }}
            - --port=29400
            - --http-port=29401
            - --token-file=/token/token
            - --log-format=json
            - {{ print "--max-total-bytes=" (.Values.server.maxTotalBytes | default (ternary "256MiB" "500MiB" $pair)) | quote }}
            {{- if .Values.tls.secret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if .Values.tls.clientCaSecret }}
            - --tls-client-ca=/client-ca/ca.crt
            {{- end }}
            {{- if $pair }}
            - {{ print "--etcd=" (join "," .Values.etcd.endpoints) | quote }}
            - {{ print "--etcd-prefix=" (.Values.etcd.prefix | default (printf "/rdzv/%s/%s" .Release.Namespace .Release.Name)) | quote }}
            {{- else }}
            - --state-dir=/state/rdzv
            {{- end }}
            {{- if $etcdFiles }}
            - --etcd-ca=/etcd/ca.crt
            {{- end }}
            {{- if .Values.etcd.tlsSecret }}
            - --etcd-cert=/etcd/tls.crt
            - --etcd-key=/etcd/tls.key
            {{- end }}
            {{- if .Values.etcd.authSecret }}
            - --etcd-password-file=/etcd-auth/password
            {{- end }}
            {{- range .Values.server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.etcd.authSecret }}
          env:
            - name: RDZV_SERVER_ETCD_USER
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: username}
          {{- end }}
          ports:
            - {name: rdzv, containerPort: 29400}
            - {name: http, containerPort: 29401}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }} }
            periodSeconds: 1
            failureThreshold: 300
          # Patient, since a server that is only busy is better than one that must load its state again.
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            failureThreshold: 6
          # A standby counts as ready, or else no rollout or drain of a pair could finish.
          readinessProbe:
            httpGet: {path: {{ ternary "/readyz?standby=ok" "/readyz" $pair | quote }}, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /token, readOnly: true}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.tls.clientCaSecret }}
            - {name: client-ca, mountPath: /client-ca, readOnly: true}
            {{- end }}
            {{- if not $pair }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- if $etcdFiles }}
            - {name: etcd, mountPath: /etcd, readOnly: true}
            {{- end }}
            {{- if .Values.etcd.authSecret }}
            - {name: etcd-auth, mountPath: /etcd-auth, readOnly: true}
            {{- end }}
      volumes:
        - name: token
          secret: {secretName: {{ include "rdzv.tokenSecret" . | quote }}}
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.tls.clientCaSecret }}
        - name: client-ca
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]  # The Secret may hold the CA's own key too.
        {{- end }}
        {{- with .Values.etcd.authSecret }}
        - name: etcd-auth
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $etcdFiles }}
        - name: etcd
          secret: {secretName: {{ quote . }}}
        {{- end }}
  {{- if not $pair }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
  {{- end }}
