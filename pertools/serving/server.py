"""`serve`: a buffer that stays with the learner, and takes calls from other processes."""

import atexit
import copy
from collections.abc import Callable
from typing import Self

from pertools.serving import messages
from pertools.serving.client import Client
from pertools.serving.messages import DELAY, GRACE, TIMEOUT, Route, Terms, seconds
from pertools.serving.service import Served, Service
from pertools.serving.sockets import SocketListener


def serve(
    buffer: Served,
    samples_per_add: float | None = None,
    *,
    delay: float = DELAY,
    gather: int | None = None,
    timeout: float | None = TIMEOUT,
) -> "Server":
    """Let other processes of this machine use `buffer`, while this one goes on using it directly.

    Threads of this process answer them. No network port is opened, and only the server's own
    clients are let in: each side proves that it has the server's key before anything is unpickled.
    A client writes its adds to a memory-mapped file, so once one has returned, its item will be
    stored even if the actor is then killed. The steps that a client's writer still holds are not
    items yet, and are in no checkpoint.

    >>> from pertools import ReplayBuffer
    >>> buffer = ReplayBuffer(1000)
    >>> with serve(buffer) as server, server.client() as client:  # Pass it to a Process.
    ...     client.add({"reward": 1.0})
    ...     server.wait(32)
    ...     buffer.sample(32).data["reward"].shape
    (32,)

    Args:
        buffer: The buffer to share. The clients of a `Mix` or a `LaBER` only draw and update.
        samples_per_add: The items to draw for each item added, both counted from now. Clients' adds
            are held back while the draws lag behind, once the learner has drawn or waited, and
            `wait` holds the learner back while they are ahead. By default nobody is held back.
        delay: The server stores clients' adds after at most this many seconds, 0.05 by default.
        gather: After this many items or 8 MiB, a client's `add` waits until they are stored. By
            default 16,384, or 128 with `samples_per_add`.
        timeout: The seconds after which any wait raises `TimeoutError`, unless the call gives its
            own. By default 600; None is no limit.

    Returns:
        A `Server`. Close it, or use it in a `with` block.
    """
    return Server(buffer, Terms.of(samples_per_add, delay, gather, timeout))


class BaseServer:
    """What a server is to its user, wherever the buffer lies."""

    close: Callable[[], None]

    def __init__(self, route: Route, terms: Terms) -> None:
        self._route = route
        self._terms = terms

    def client(self) -> Client:
        """A new client, to pass to an actor or to use here. It connects at its first call."""
        return Client(copy.copy(self._route), self._terms)

    def wait(self, n: int, timeout: float | None = None) -> None:
        """Return once a batch of n may be drawn: `min_size` is met, and so is `samples_per_add`.

        It first stores what clients have added, and raises a refusal that none of them has raised.

        Args:
            n: The batch size.
            timeout: Seconds until a `TimeoutError`, by default those given to `serve`.
        """
        limit = seconds(timeout, self._terms.timeout)
        messages.wait_to_draw(lambda left: self._may_draw(n, left), n, limit)

    def _may_draw(self, n: int, timeout: float) -> bool:
        return messages.ask(self._route, timeout + GRACE, "may_draw", n, timeout, raises=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        messages.close_after(error, self.close)


class Server(BaseServer):
    """What `serve` returns.

    It holds the `buffer`, and the other arguments as its `terms`.
    """

    def __init__(self, buffer: Served, terms: Terms) -> None:
        self._service = Service(buffer, terms, messages.pickled)
        self._listener = SocketListener(self._service.answer)
        super().__init__(self._listener.route, terms)
        self._service.start()
        atexit.register(self.close)

    def _may_draw(self, n: int, timeout: float) -> bool:
        if not self._listener.is_open:
            raise ConnectionError("this server is closed, or is another process's: use a client")
        return self._service.may_draw(n, timeout, raises=True)

    def close(self) -> None:
        """Store all that clients have added, and stop: they then get a `ConnectionError`.

        It raises a refusal that neither a client nor `wait` has raised.
        """
        if self._listener.is_open:
            self._service.close()
            self._listener.close(GRACE)
            atexit.unregister(self.close)
            self._service.raise_refusal()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a server stays in its own process: pass server.client() instead")
