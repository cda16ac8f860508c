# A runtime for Kubeflow Trainer v2 whose nodes run `rdzv run`. The image needs rdzv beside PyTorch.
# In a namespace with `helm install rdzv deploy/helm/rdzv` the nodes meet at that server. In any other, node 0 runs one.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch-rdzv
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}  # Trainer then sets the PET_* variables, from which rdzv run takes the size, the rank and node 0's name.
  template:
    spec:
      replicatedJobs:
        - name: node  # Trainer finds the Job and the container by these two names and the label.
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # With --max-restarts, rdzv restarts the workers inside their pod. This counts pods that are lost.
              backoffLimit: 6
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  - action: FailJob  # the job has failed for good, or its command line is wrong
                    onExitCodes: {containerName: node, operator: In, values: [1, 2]}
              template:
                metadata:
                  labels:
                    rdzv-client: "true"  # for the server's NetworkPolicy
                spec:
                  restartPolicy: Never
                  automountServiceAccountToken: false
                  terminationGracePeriodSeconds: 45  # the workers get 30 s, as under torchrun
                  securityContext:
                    runAsNonRoot: true
                    seccompProfile: {type: RuntimeDefault}
                  containers:
                    - name: node
                      image: your-training-image
                      command: [rdzv, run]  # A TrainJob gives args. Its own command would replace this.
                      env:
                        - name: RDZV_JOB  # the TrainJob's name. The TrainJob gives RDZV_TOKEN.
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}
                        - name: RDZV_LAUNCH_ID  # so that a TrainJob that is made again is a new launch
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
                        - name: RDZV_ENDPOINT
                          valueFrom: {configMapKeyRef: {name: rdzv-server, key: endpoint, optional: true}}
                        - name: RDZV_TLS_CA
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
                      configMap: {name: rdzv-server, optional: true}
                    - name: shm  # NCCL and data loaders need more than a container's 64 MB
                      emptyDir: {medium: Memory}
