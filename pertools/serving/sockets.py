"""The route between processes of one machine: `multiprocessing` connections on a Unix socket.

The socket lies in a folder that only its owner can enter, and each side proves that it has the
server's key before anything is unpickled.
"""

import os
import secrets
import shutil
import socket
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any

from pertools.serving.messages import Route
from pertools.serving.spool import Spool
from pertools.support import processes

_LONGEST_FOLDER = 64  # A socket's whole path has about 100 bytes at most.
_LARGEST_READ = 2**24
_GONE = "the buffer's server is closed, its process has died, or it is on another machine"


class _Line(Connection):
    """A connection that keeps its socket, for the settings."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__(os.dup(end.fileno()))
        self.socket = end
        end.setblocking(True)
        # Each read end in a wait for the learner's GIL, so let it get all that it asks for.
        with suppress(OSError):  # Some systems refuse a size that others only cap.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LARGEST_READ)
            if sys.platform == "linux":  # On macOS the reader would wait for more than can be sent.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _LARGEST_READ)

    def hang_up(self) -> None:
        """Unlike closing, this holds even if a child has a copy."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        super().close()


class SocketRoute(Route):
    """Opens a connection for each thread that is in a call, and keeps them for later calls."""

    def __init__(self, path: str, key: bytes) -> None:
        self._path, self._key = path, key
        self._idle: list[_Line] = []
        processes.call_in_child(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path, self._key)

    def __repr__(self) -> str:
        return f"socket {self._path!r}"

    def exchange(self, request: bytes, timeout: float, *, adding: bool) -> bytes:
        """The server's answer. A connection that fails is dropped, with any half of a message."""
        try:
            line, is_new = self._idle.pop(), False
        except IndexError:
            line, is_new = _Line(socket.socket(socket.AF_UNIX)), True
        try:
            # `Connection` has no timeout of its own for writing, or within a message.
            whole, fraction = divmod(max(timeout, 0.001), 1)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                limit = struct.pack("ll", int(whole), int(fraction * 1e6))
                line.socket.setsockopt(socket.SOL_SOCKET, option, limit)
            if is_new:
                line.socket.connect(self._path)
                answer_challenge(line, self._key)
                deliver_challenge(line, self._key)
            line.send_bytes(request)
            answer = line.recv_bytes()
        except BaseException as error:
            line.hang_up()
            line.close()
            if isinstance(error, BlockingIOError):
                raise TimeoutError(f"the server has not answered within {timeout:g} s") from None
            if isinstance(error, OSError | EOFError | AuthenticationError):
                raise ConnectionError(f"{_GONE} ({error!r})") from error
            raise
        self._idle.append(line)
        return answer

    def new_spool(self) -> Spool:
        """A file beside the socket. Its lock tells the server that the client is still there."""
        try:
            spool = Spool(os.path.join(os.path.dirname(self._path), secrets.token_hex(16)))
        except FileNotFoundError:
            raise ConnectionError(_GONE) from None
        spool.claim()
        return spool

    def check(self) -> None:
        """An idle connection has something to read only if the server has hung up."""
        with suppress(IndexError):
            line = self._idle.pop()
            is_gone = line.poll()
            self._idle.append(line)
            if is_gone:
                raise ConnectionError(_GONE)

    def close(self) -> None:
        """Close this process's copies of the connections that no call is using."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    after_fork = __del__ = close


class SocketListener:
    """Answers each connection in a thread of its own, so that a stalled one blocks no other."""

    def __init__(self, answer: Callable[[bytes], bytes]) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise OSError("serve needs Unix sockets; here, use pertools.integrations.ray.serve")
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= _LONGEST_FOLDER else "/tmp"
        self._folder = tempfile.mkdtemp(prefix="pertools-", dir=parent)
        self._path, self._key = os.path.join(self._folder, "socket"), secrets.token_bytes(32)
        self.route = SocketRoute(self._path, self._key)
        self._answer = answer
        self.is_open = True
        # A child that kept one of these sockets open would hide this process's death from the
        # clients. So a fork waits until a new one is listed, and the child closes them all.
        self._lock = processes.fork_safe_lock()
        self._peers: dict[threading.Thread, _Line] = {}
        with self._lock:
            self._socket = socket.socket(socket.AF_UNIX)
            processes.call_in_child(self)
        self._socket.bind(self._path)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._thread = threading.Thread(target=self._accept, name="pertools server", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        while wait([self._socket]) and self.is_open:
            try:
                with self._lock:
                    line = _Line(self._socket.accept()[0])
                    thread = threading.Thread(
                        target=self._talk, args=(line,), name="pertools server", daemon=True
                    )
                    thread.start()
                    self._peers[thread] = line
            except (OSError, RuntimeError):  # Out of files or threads, until a client leaves.
                time.sleep(0.05)

    def _talk(self, line: _Line) -> None:
        try:
            with suppress(OSError, EOFError, AuthenticationError):
                deliver_challenge(line, self._key)
                answer_challenge(line, self._key)
                while True:  # A message that was cut short raises, so none of it is stored.
                    line.send_bytes(self._answer(line.recv_bytes()))
        finally:
            with self._lock:
                line.hang_up()
                line.close()
                del self._peers[threading.current_thread()]

    def close(self, timeout: float) -> None:
        """Hang up on every client, and remove the socket."""
        with self._lock:
            if not self.is_open:
                return
            self.is_open = False
        with suppress(OSError), socket.socket(socket.AF_UNIX) as knock:  # Either wakes `_accept`.
            knock.setblocking(False)
            knock.connect_ex(self._path)
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(timeout)
        with self._lock:
            self._socket.close()
            threads = list(self._peers)
            for line in self._peers.values():
                line.hang_up()
        shutil.rmtree(self._folder, ignore_errors=True)
        deadline = time.monotonic() + timeout
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def after_fork(self) -> None:
        """Close this process's copies of the sockets. The parent goes on serving."""
        self.is_open = False
        self._socket.close()
        while self._peers:
            self._peers.popitem()[1].close()
