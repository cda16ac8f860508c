"""The rdzv service and its commands. `with rendezvous.serve() as server:` runs a server inside a program."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rendezvous.journal import BadState
    from rendezvous.server.embedded import EmbeddedServer, serve
    from rendezvous.server.net.listeners import CannotListen
    from rendezvous.server.server import Server
    from rendezvous.server.settings import Settings

__all__ = ["BadState", "CannotListen", "EmbeddedServer", "Server", "Settings", "serve"]

_MODULES = {
    "BadState": "journal",
    "CannotListen": "server.net.listeners",
    "EmbeddedServer": "server.embedded",
    "Server": "server.server",
    "Settings": "server.settings",
    "serve": "server.embedded",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> object:
    """On demand, so that an agent does not wait for pydantic to load."""
    if name not in _MODULES:
        raise AttributeError(f"module 'rendezvous' has no attribute {name!r}")
    return getattr(import_module(f"rendezvous.{_MODULES[name]}"), name)
