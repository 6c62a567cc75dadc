"""The bytes of one client's calls, in a file that both sides map, so that they outlive it."""

import mmap
import platform
import secrets
import tempfile
import threading
import weakref

# The counters at its start. Each has one writer, and a position never goes back.
WRITTEN = 0  # the position behind the last whole call
_START = 1  # the position of the first byte that it still holds
NOTICES = 2  # how often the server has had news for the client, or CLOSED
CLOSED = -1
_HEADER, _FIRST_SIZE = 24, 2**16
_REORDERS_STORES = platform.machine().lower() not in ("x86_64", "amd64")


class Spool:
    """A call counts once `WRITTEN` has moved, which is one store, so no kill tears a call."""

    def __init__(self, path: str | None = None) -> None:
        self.is_shared = path is not None
        self.name = path or secrets.token_hex(16)
        self._file = open(path, "a+b") if path else tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False  # The server's last read is then.
        self._grow(_FIRST_SIZE)

    def _grow(self, size: int) -> None:
        # Real zeros: on a full disk this raises, while writing to a mapped hole would crash.
        with open(self._file.fileno(), "ab", closefd=False) as file:
            file.write(bytes(max(size - file.tell(), 0)))
        self._memory = mmap.mmap(self._file.fileno(), 0)
        self.counters = memoryview(self._memory)[:_HEADER].cast("q")

    def append(self, data: bytes) -> int:
        """Add whole calls, and return how many bytes it holds."""
        written = self.counters[WRITTEN]
        first = _HEADER + written - self.counters[_START]
        if (stop := first + len(data)) > len(self._memory):
            self._grow(max(stop, 2 * len(self._memory)))
        self._memory[first:stop] = data
        if _REORDERS_STORES:
            _fence()
        self.counters[WRITTEN] = written + len(data)
        return stop

    def rewind(self) -> None:
        """Use the room again, once the server has all that was written."""
        self.counters[_START] = self.counters[WRITTEN]

    def read(self, position: int) -> tuple[int, bytes]:
        """The whole calls that it holds from this position on, and where they begin."""
        written, start = self.counters[WRITTEN], self.counters[_START]
        position = max(position, start)
        if (count := written - position) <= 0:
            return position, b""
        if _REORDERS_STORES:
            _fence()
        first = _HEADER + position - start
        if first + count > len(self._memory):
            self._grow(0)  # The client has made the file longer.
        return position, self._memory[first : first + count]

    def claim(self) -> bool:
        """Lock the file until this object or its process ends. False while another has it."""
        import fcntl  # Windows lacks it, and shares no spools.

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def _fence() -> None:
    """Python's only memory barrier: nothing moves across a release and a later acquire."""
    lock = threading.Lock()
    with lock:
        pass
    lock.acquire()
