"""The agent of a Kubernetes pod, whose workers run in another container under wrapper.sh."""
