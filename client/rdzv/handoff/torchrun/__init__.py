"""`torchrun --rdzv-backend=rdzv` on PyTorch 2.4 and 2.5, which read no entry point."""


def register() -> None:
    """Does what PyTorch itself does from 2.6 on. Doing it twice is harmless."""
    from importlib.metadata import entry_points

    from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

    rendezvous_handler_registry.register("rdzv", entry_points(group="torchrun.handlers")["rdzv"].load()())
