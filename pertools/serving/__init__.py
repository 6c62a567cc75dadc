"""One buffer for actors in other processes.

A `Client` gathers adds in its outbox. A route carries its messages: a local socket, or Ray. A
`Service` answers them in the buffer's own process.
"""

from pertools.serving.client import Client
from pertools.serving.server import Server, serve

__all__ = ["Client", "Server", "serve"]
