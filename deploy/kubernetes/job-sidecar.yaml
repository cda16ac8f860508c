# A gang of three pods, whose image needs a shell but not rdzv. It expects `helm install rdzv deploy/helm/rdzv`
# in its namespace, and `rdzv token train` in the Secret train-rdzv. Change the two images and the command, and the size
# in its three places. The Job's name is also in the NetworkPolicy below.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3  # pods past --nnodes are spares
  parallelism: 3
  # rdzv restarts the command inside its pod. This counts pods that are lost.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob  # the job has spent its restarts (1), or the program says that it cannot work (42)
        onExitCodes: {containerName: train, operator: In, values: [1, 42]}
      - action: Ignore  # the pod was stopped, which is no fault of the job's
        onExitCodes: {containerName: train, operator: In, values: [143]}
  template:
    metadata:
      labels:
        rdzv-client: "true"  # for the server's NetworkPolicy
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 130  # twice --stop-timeout: for the agreed step, and then for TERM
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: rdzv
          image: rdzv:0.2.0
          restartPolicy: Always  # which makes it a sidecar
          command: [rdzv, sidecar]
          args: [--once, --nnodes=3, --nproc-per-node=1, --max-restarts=3, --final-exit-codes=42, --stop-timeout=60,
                 --rejoin-timeout=90]
          env:
            - name: RDZV_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: RDZV_LAUNCH_ID  # so that a Job that is made again is a new launch
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: RDZV_ENDPOINT
              valueFrom: {configMapKeyRef: {name: rdzv-server, key: endpoint}}
            - name: RDZV_TOKEN
              valueFrom: {secretKeyRef: {name: train-rdzv, key: token}}
            - name: RDZV_TLS_CA  # set only if the chart has TLS
              valueFrom: {configMapKeyRef: {name: rdzv-server, key: caFile, optional: true}}
          ports:
            - {name: rdzv-sidecar, containerPort: 29402}
          # The main container starts when this passes, and by then the wrapper is in the volume.
          startupProbe:
            httpGet: {path: /healthz, port: 29402}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: 29402}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 256Mi} # For snapshots, add five times the size of the pod's training state.
          securityContext:
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: rdzv, mountPath: /rdzv}
            - {name: rdzv-server, mountPath: /rdzv-server, readOnly: true}
      containers:
        - name: train
          image: your-training-image
          command: [/rdzv/run]
          args: [python, train.py]  # with --nproc-per-node above 1: [torchrun, train.py]
          env:
            - name: RDZV_TOKEN  # for a command that uses rdzv itself
              valueFrom: {secretKeyRef: {name: train-rdzv, key: token}}
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: rdzv, mountPath: /rdzv}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: rdzv
          emptyDir: {medium: Memory, sizeLimit: 16Mi}  # so that a busy disk cannot hold up the sidecar
        - name: rdzv-server
          configMap: {name: rdzv-server}
        - name: shm  # NCCL and data loaders need more than a container's 64 MB
          emptyDir: {medium: Memory}
---
# PyTorch's store, gloo and NCCL ask for no token, so only the Job's own pods may reach its pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels: {batch.kubernetes.io/job-name: train}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {batch.kubernetes.io/job-name: train}
