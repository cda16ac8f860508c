image:
  # There is no published image: build deploy/Dockerfile, and push it to a registry of yours.
  repository: rdzv
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

token:
  # A Secret with the key `token`. Without one, the chart makes a random token and keeps it through upgrades.
  # Give one where `helm template` renders the chart, as under Argo CD, since each rendering makes a new token.
  existingSecret: ""

# TLS on both of the server's ports. The server reads these Secrets when it starts.
tls:
  secret: ""  # a Secret with tls.crt and tls.key, for the endpoint's host names
  ca: ""  # who signed that certificate, in PEM, for the Jobs: --set-file tls.ca=ca.crt
  clientCaSecret: ""  # a Secret with ca.crt, to demand client certificates that it signed

# With no endpoints, one server keeps its state on a volume. With some, two servers keep it in that etcd.
etcd:
  endpoints: []
  prefix: ""  # default: /rdzv/NAMESPACE/RELEASE
  tlsSecret: ""  # a Secret with ca.crt, tls.crt and tls.key
  caSecret: ""  # or one with only ca.crt, for an etcd that asks for no client certificate
  authSecret: ""  # a Secret with username and password, for an etcd with authentication on

storage:
  size: 16Gi
  className: ""  # block storage, not NFS

server:
  # The state is in memory, and a snapshot needs a copy. On etcd, keep it to an eighth of the quota.
  maxTotalBytes: ""  # default: 500MiB, or 256MiB on etcd
  # 0.0.0.0 is IPv4. Write "::" for a cluster with IPv6.
  host: 0.0.0.0
  extraArgs: []

resources:
  requests: {cpu: "1", memory: 2Gi}
  # No limit on CPU: a throttled server answers a wave of joins late.
  limits: {memory: 2Gi}

networkPolicy:
  enabled: true
  # Who may reach the native port and the HTTP port, as a NetworkPolicy's peers.
  clients:
    - podSelector: {matchLabels: {rdzv-client: "true"}}
  monitors:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

disruptionBudget:
  enabled: true

priorityClassName: ""
nodeSelector: {}
tolerations: []
