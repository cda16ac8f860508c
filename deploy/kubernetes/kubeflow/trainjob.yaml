# Three nodes on runtime.yaml. Change the image and the script.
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
    numNodes: 3
    numProcPerNode: 1
