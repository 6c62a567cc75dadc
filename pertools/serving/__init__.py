"""One buffer for actors in other processes.

A `Client` writes its adds to a spool, through its `Outbox`. A `Service` in the buffer's own process
has an `Inbox` for each, which stores them. A route carries requests: a local socket, or Ray.
"""

from pertools.serving.client import Client
from pertools.serving.server import Server, serve

__all__ = ["Client", "Server", "serve"]
