"""The job's end of its socket to trainpace, over which each message is a line of JSON.

The job sends these, named by the key "is":

    hello    before all else: `launched`, `rank`, `framework`, and whether it is `countable`
    steps    `steps`, each [at, seconds, samples, waited]; `losses`, each [step, loss];
             `asynchronous`; `memory`, the MiB that it holds on the host and on devices;
             `compiled`, the steps that compiled something, if any; and `used`, if the job now waits
             for its turn
    profile  `window`, its `updates`, `frames` and `amounts`; or `python` and `own_lines`; or a
             `fault`. A loader's worker sends no hello, and `launched` and `rank` for a window
    restart  the steps so far were not those of training
    fault    `text`; the hook has switched itself off

Where the job takes turns, trainpace sends orders. `until` is the step after which to wait, or null
for never. `timed` marks a turn, in which steps are sent rarely. `heap` lists what is to be done
to the heap, once each: `keep` and `huge`. A job looks for orders only when it has reached `until`.
"""

from __future__ import annotations

import json
import os
import socket
from typing import Any

# A script may have set SIGPIPE to kill it, as command-line tools do.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def launched_rank() -> int:
    """Of the process that trainpace started, which may be a launcher."""
    return _number("TRAINPACE_HOOK_RANK") or 0


def own_rank() -> int | None:
    return _number("RANK")


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


class Channel:
    """Its methods raise OSError once trainpace has gone."""

    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # whatever default the script has set
        self._encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
        self._unread = b""
        try:
            self._socket.connect(path)
        except OSError:
            self.close()
            raise

    def send(self, message: dict[str, Any]) -> None:
        self._socket.sendall(self._encode(message).encode() + b"\n", _NO_SIGPIPE)

    def receive(self, wait: bool) -> list[dict[str, Any]]:
        """The orders that have come. With `wait`, it returns once there is anything to read."""
        try:
            data = self._socket.recv(1 << 16, 0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionError("trainpace has closed the socket")
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self._socket.close()
