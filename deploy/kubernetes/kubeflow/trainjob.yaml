# Three nodes on runtime.yaml, with the job's token in the Secret train-rdzv. Change the image and the script.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    name: torch-rdzv
  trainer:
    image: your-training-image
    args: [--max-restarts=3, train.py]  # what follows `rdzv run`
    env:
      - name: RDZV_TOKEN
        valueFrom: {secretKeyRef: {name: train-rdzv, key: token}}
    numNodes: 3
    numProcPerNode: 1
