"""What the requests of PyTorch's TCPStore and of MPI's PMI mean here."""
