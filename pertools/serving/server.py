"""`serve`: a buffer that stays with the learner, and takes calls from other processes."""

import atexit
from typing import Self

from pertools.buffer import ReplayBuffer
from pertools.serving.client import Client, too_few
from pertools.serving.messages import DELAY, TIMEOUT, Terms, pickled, seconds
from pertools.serving.service import Service
from pertools.serving.sockets import SocketListener

_LAST_ANSWERS = 5.0  # seconds for which `close` waits for calls that are under way


def serve(
    buffer: ReplayBuffer,
    samples_per_add: float | None = None,
    *,
    delay: float = DELAY,
    gather: int | None = None,
    timeout: float | None = TIMEOUT,
) -> "Server":
    """Let other processes of this machine use `buffer`, while this one goes on using it directly.

    Threads of this process answer them. No network port is opened, and only the server's own
    clients are let in.

    >>> buffer = ReplayBuffer(1000)
    >>> with serve(buffer) as server, server.client() as client:  # Pass it to a Process.
    ...     client.add({"reward": 1.0})
    ...     server.wait(32)
    ...     buffer.sample(32).data["reward"].shape
    (32,)

    Args:
        buffer: The buffer to share.
        samples_per_add: The items to draw for each item added, both counted from now. Clients' adds
            are held back while the draws lag behind, and `wait` holds the learner back while they
            are ahead. By default nobody is held back.
        delay: A client gathers its adds for at most this many seconds, 0.05 by default.
        gather: It sends them sooner when it has this many items or 8 MiB, and its `add` waits if
            the ones before are still on their way. By default 16,384, or 128 with
            `samples_per_add`.
        timeout: The seconds after which any wait raises `TimeoutError`, unless the call gives its
            own. By default 600; None is no limit.

    Returns:
        A `Server`. Close it, or use it in a `with` block.
    """
    return Server(buffer, Terms.of(samples_per_add, delay, gather, timeout))


class Server:
    """What `serve` returns.

    Args:
        buffer: The buffer that it serves.
        terms: The other arguments of `serve`.
    """

    def __init__(self, buffer: ReplayBuffer, terms: Terms) -> None:
        self._terms, self._service = terms, Service(buffer, terms, pickled)
        self._listener = SocketListener(self._service.answer)
        atexit.register(self.close)

    def client(self) -> Client:
        """A new client, to pass to a process. It connects at its first call."""
        return Client(self._listener.route(), self._terms)

    def wait(self, n: int, timeout: float | None = None) -> None:
        """Return once a batch of n may be drawn: `min_size` is met, and so is `samples_per_add`.

        Args:
            n: The batch size.
            timeout: Seconds until a `TimeoutError`, by default those given to `serve`.
        """
        if not self._listener.is_open:
            raise ConnectionError("this server is closed, or is another process's: use a client")
        limit = seconds(timeout, self._terms.timeout)
        if not self._service.may_draw(n, limit):
            raise too_few(n, limit)

    def close(self) -> None:
        """Stop serving. The buffer stays as it is, and clients get a `ConnectionError`."""
        atexit.unregister(self.close)
        if self._listener.is_open:
            self._service.close()
            self._listener.close(_LAST_ANSWERS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a server stays in its own process: pass server.client() instead")
