"""From a group to a backend's communicator. Each backend is one module, imported on demand."""
