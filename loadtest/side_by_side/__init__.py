"""rdzv beside PyTorch's C++ TCPStore, under one driver that does little more than move bytes."""
