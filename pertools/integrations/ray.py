"""A buffer in a Ray actor, for actors and learners on many machines."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import cloudpickle

try:
    import ray
except ImportError as error:
    raise ImportError("this needs Ray: pip install 'pertools[ray]'") from error

from pertools.buffer import ReplayBuffer
from pertools.serving.messages import DELAY, TIMEOUT, Route, Terms, seconds
from pertools.serving.server import BaseServer
from pertools.serving.service import Service
from pertools.support.files import atomic_write

__all__ = ["RayServer", "serve"]

_CHUNK_BYTES = 2**24
# Adds that are held back have threads of their own, so they never keep the learner waiting.
_THREADS = {"adding": 16, "others": 16}


def serve(
    buffer: ReplayBuffer | Callable[[], ReplayBuffer],
    samples_per_add: float | None = None,
    *,
    delay: float = DELAY,
    gather: int | None = None,
    timeout: float | None = TIMEOUT,
    actor_options: Mapping[str, Any] | None = None,
) -> "RayServer":
    """Move a buffer into a Ray actor. Call `ray.init` first; the learner then uses a client too.

    An item is safe from its actor's death once `flush` has returned.

    The actor gets a copy, in its memory, and `buffer` itself sees nothing more. If the actor dies,
    all that happened since the last `save` is lost, and clients raise `ConnectionError`.

    Args:
        buffer: The buffer, or a function that builds it in the actor. Use a function for a `Disk`
            on that machine, or for a buffer that this machine cannot hold.
        samples_per_add: As in `pertools.serve`, and so are `delay`, `gather` and `timeout`.
        actor_options: Ray's options for the actor, such as `num_cpus` or `resources`. By default it
            reserves nothing.
    """
    terms, options = Terms.of(samples_per_add, delay, gather, timeout), dict(actor_options or {})
    if not (isinstance(buffer, ReplayBuffer) or callable(buffer)):
        raise TypeError(
            f"serve takes a ReplayBuffer or a function for one, not {buffer!r:.60}. Nobody could "
            "add to the actor's copy of a Mix or a LaBER: serve the buffers themselves"
        )
    if options.get("max_restarts") or options.get("max_task_retries"):
        raise ValueError(
            "Ray would restart the buffer as it first was, and repeat adds: leave out max_restarts "
            "and max_task_retries, and serve a loaded checkpoint instead"
        )
    if not ray.is_initialized():
        raise ConnectionError("this process is not connected to Ray: call ray.init first")
    options = {"num_cpus": 0, **options, "max_restarts": 0}
    actor = ray.remote(concurrency_groups=_THREADS, **options)(_BufferActor).remote()
    try:
        with _explained(terms.timeout):
            started = actor.start.remote(cloudpickle.dumps(buffer), terms)
            ray.get(started, timeout=max(terms.timeout, TIMEOUT))
    except BaseException:
        ray.kill(actor)
        raise
    return RayServer(actor, terms)


class RayServer(BaseServer):
    """What `serve` returns. Its actor ends with `close`, or with the process that called `serve`.

    `actor` is Ray's handle of the one that holds the buffer, and `terms` are the other arguments.
    """

    def __init__(self, actor: Any, terms: Terms) -> None:
        super().__init__(_RayRoute(actor), terms)
        self.actor = actor
        self._timeout = terms.timeout

    def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> None:
        """Write a checkpoint on this machine, atomically. `ReplayBuffer.load` reads it.

        The actor writes it to its own temporary folder, while clients wait, and sends it in parts.

        Args:
            path: The file. Its folder is made if need be.
            timeout: Seconds for the writing and for each part, by default those given to `serve`.
        """
        limit = seconds(timeout, self._timeout)
        with atomic_write(path) as file, _explained(limit):
            ray.get(self.actor.write_checkpoint.remote(token := os.urandom(8)), timeout=limit)
            while chunk := ray.get(self.actor.read_checkpoint.remote(token), timeout=limit):
                file.write(chunk)

    def close(self) -> None:
        """End the actor. A buffer on its `Disk` is flushed first, and any other is lost.

        It raises a refusal that neither a client nor `wait` has raised.
        """
        if ray.is_initialized():
            try:
                with suppress(ConnectionError), _explained(self._timeout):
                    ray.get(self.actor.close.remote(), timeout=max(self._timeout, TIMEOUT))
            finally:
                ray.kill(self.actor)


class _BufferActor:
    def start(self, pickled_buffer: bytes, terms: Terms) -> None:
        given = pickle.loads(pickled_buffer)
        self._buffer = given() if callable(given) else given
        if not isinstance(self._buffer, ReplayBuffer):
            raise TypeError(f"the function must return a ReplayBuffer, not {self._buffer!r:.60}")
        self._service = Service(self._buffer, terms, cloudpickle.dumps)
        self._service.start()
        self._checkpoint: tuple[bytes, IO[bytes]] | None = None

    @ray.method(concurrency_group="adding")
    def store(self, request: bytes) -> bytes:
        return self._service.answer(request)

    @ray.method(concurrency_group="others")
    def answer(self, request: bytes) -> bytes:
        return self._service.answer(request)

    def write_checkpoint(self, token: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="pertools-", ignore_cleanup_errors=True) as folder:
            self._buffer.save(path := Path(folder, "checkpoint"))
            self._checkpoint = token, path.open("rb")  # An open file outlives its name.

    def read_checkpoint(self, token: bytes) -> bytes:
        if self._checkpoint is None or self._checkpoint[0] != token:
            raise RuntimeError("another save of this server began meanwhile: save one at a time")
        if not (chunk := self._checkpoint[1].read(_CHUNK_BYTES)):
            self._checkpoint[1].close()
        return chunk

    def close(self) -> None:
        self._service.close()
        self._buffer.close()
        self._service.raise_refusal()


class _RayRoute(Route):
    """Ray passes a message above 100 kB through its object store, and a smaller one directly."""

    encode = staticmethod(cloudpickle.dumps)  # The other side has another `__main__`.

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __repr__(self) -> str:
        return repr(self._actor)

    def exchange(self, request: bytes, timeout: float, *, adding: bool) -> bytes:
        with _explained(timeout):
            method = self._actor.store if adding else self._actor.answer
            return ray.get(method.remote(request), timeout=timeout)


@contextmanager
def _explained(timeout: float) -> Iterator[None]:
    """Ray's errors, as those of a server on one machine."""
    if not ray.is_initialized():  # A call would start a new Ray, which has no such actor.
        raise ConnectionError("this process is not connected to Ray")
    try:
        yield
    except ray.exceptions.GetTimeoutError:
        raise TimeoutError(f"the buffer's actor has not answered within {timeout:g} s") from None
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise ConnectionError("the buffer's actor is closed, dead or out of reach") from error
