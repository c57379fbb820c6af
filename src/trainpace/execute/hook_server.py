"""trainpace's end of the socket that a job's hooks report to. `hooks/channel.py` has the messages.

A node runs this too, so it needs no NumPy.
"""

import contextlib
import json
import socket
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainpace.execute.cleanup import scratch_folder

# All that the hooks read, so that a job inherits none of them from a trainpace further out.
HOOK_VARIABLES = ("TRAINPACE_HOOK_SOCKET", "TRAINPACE_HOOK_RANK", "TRAINPACE_HOOK_TURNS")
_LONGEST_FOLDER = 55  # bytes; a socket's whole path may have 103 on macOS, and 107 on Linux
_CHUNK = 1 << 18


class HookMessage(NamedTuple):
    """What one process of a rank has sent. Its times are on the job's clock."""

    rank: int  # that trainpace started
    process: int  # counts that node's connections
    body: dict[str, Any]  # {"is": "end"} once the connection has closed


class _Connection:
    def __init__(self, peer: socket.socket, number: int) -> None:
        peer.setblocking(False)
        self.socket, self.number = peer, number
        self.rank: int | None = None
        self.unread = b""


class HookServer:
    """One launch's socket, in a folder that only this user can enter."""

    def __init__(self, takes_turns: bool) -> None:
        """With `takes_turns`, each process waits after its first step until `allow` is called."""
        self._takes_turns = takes_turns
        self._connections: list[_Connection] = []
        self._accepted = 0
        self._order = b""  # the last, which a process that connects late also gets
        is_short = len(tempfile.gettempdir().encode()) <= _LONGEST_FOLDER
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(scratch_folder(None if is_short else Path("/tmp")))
            self._path = str(folder / "hooks")
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(self._path)
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self._cleanup = stack.pop_all()

    def variables(self, rank: int) -> dict[str, str]:
        values = self._path, str(rank), "1" * self._takes_turns
        return dict(zip(HOOK_VARIABLES, values, strict=True))

    def sources(self) -> list[int]:
        """Descriptors that become readable when `read` has something to give."""
        sockets = (self._listener, *(connection.socket for connection in self._connections))
        return [descriptor for each in sockets if (descriptor := each.fileno()) >= 0]

    def read(self, now: float) -> list[HookMessage]:
        """All that has come, without waiting. `now` is on the job's clock."""
        shift = now - time.clock_gettime(time.CLOCK_MONOTONIC)
        with contextlib.suppress(OSError):  # nobody else is waiting
            while True:
                self._accept()
        messages: list[HookMessage] = []
        for connection in list(self._connections):
            try:
                self._read(connection, shift, messages)
            except BlockingIOError:
                continue
            except (OSError, EOFError, ValueError, LookupError, TypeError):
                self._connections.remove(connection)
                connection.socket.close()
                if connection.rank is not None:
                    messages.append(HookMessage(connection.rank, connection.number, {"is": "end"}))
        return messages

    def allow(self, until: int | None, is_timed: bool = False, heap: Sequence[str] = ()) -> None:
        """Let every process go on until it has made that many steps, or with None for good."""
        order = {"until": until, "timed": is_timed, "heap": heap}
        self._order = json.dumps(order).encode() + b"\n"
        for connection in self._connections:
            self._send_order(connection)

    def close(self) -> None:
        """The hooks switch themselves off, and a process that is waiting goes on."""
        while self._connections:
            self._connections.pop().socket.close()
        self._cleanup.close()

    def _accept(self) -> None:
        self._connections.append(_Connection(self._listener.accept()[0], self._accepted))
        self._accepted += 1
        self._send_order(self._connections[-1])

    def _send_order(self, connection: _Connection) -> None:
        with contextlib.suppress(OSError):  # it has gone, which `read` will find
            connection.socket.send(self._order)

    def _read(self, connection: _Connection, shift: float, messages: list[HookMessage]) -> None:
        while data := connection.socket.recv(_CHUNK):
            *lines, connection.unread = (connection.unread + data).split(b"\n")
            for body in map(json.loads, lines):
                if connection.rank is None:
                    connection.rank = int(body["launched"])
                for step in body.get("steps", ()):
                    step[0] += shift
                messages.append(HookMessage(connection.rank, connection.number, body))
        raise EOFError
