# A gang of three pods under torchrun, whose image has rdzv installed beside PyTorch. It expects
# `helm install rdzv deploy/helm/rdzv` in its namespace, and `rdzv token train-torchrun` in the Secret
# train-torchrun-rdzv. Change the image and the script, and the size in its three places.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-torchrun
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # torchrun restarts the workers inside their pod. This counts pods that are lost, or have no restarts left.
  backoffLimit: 2
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels:
        rdzv-client: "true"  # for the server's NetworkPolicy
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # torchrun gives its workers 30 s
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: your-training-image
          command: [torchrun]
          args:
            - --rdzv-backend=rdzv
            - --rdzv-id=$(RDZV_JOB)
            - --rdzv-conf=name=$(RDZV_JOB)-$(JOB_COMPLETION_INDEX),rank=$(JOB_COMPLETION_INDEX),host=$(NODE_NAME)
            - --nnodes=3
            - --nproc-per-node=1
            - --max-restarts=3
            - train.py
          env:
            - name: RDZV_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: RDZV_LAUNCH_ID  # so that a Job that is made again is a new launch
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: RDZV_ENDPOINT
              valueFrom: {configMapKeyRef: {name: rdzv-server, key: endpoint}}
            - name: RDZV_TOKEN
              valueFrom: {secretKeyRef: {name: train-torchrun-rdzv, key: token}}
            - name: RDZV_TLS_CA  # set only if the chart has TLS
              valueFrom: {configMapKeyRef: {name: rdzv-server, key: caFile, optional: true}}
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: rdzv-server, mountPath: /rdzv-server, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: rdzv-server
          configMap: {name: rdzv-server}
        - name: shm  # NCCL and data loaders need more than a container's 64 MB
          emptyDir: {medium: Memory}
