"""The rdzv service and its commands. `with rendezvous.serve() as server:` runs a server inside a program."""

import logging

from rendezvous.server.embedded import EmbeddedServer, serve
from rendezvous.server.listeners import CannotListen
from rendezvous.server.server import Server
from rendezvous.server.settings import Settings

__all__ = ["CannotListen", "EmbeddedServer", "Server", "Settings", "serve"]

logging.getLogger(__name__).addHandler(logging.NullHandler())
