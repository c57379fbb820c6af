"""How trainpace starts the agents on its nodes and talks to them, in lines of JSON.

trainpace sends requests. An agent sends one reply to each, and events while a job runs. A node may
get the requests of others, since that is how srun passes standard input on. srun also merges the
nodes' output, and keeps only lines of up to 1024 bytes whole, so what comes back is cut into pieces
that each name their node.
"""

import base64
import contextlib
import functools
import io
import json
import os
import re
import selectors
import subprocess
import time
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil
import pynvml

from trainpace.execute.job import NodeLost
from trainpace.model.errors import TrainpaceError
from trainpace.model.units import format_duration

Message = dict[str, Any]

POLL = 0.25  # seconds for which a wait lasts before it looks for an interruption
PARTING = 40.0  # seconds for an agent to kill its ranks and remove its files
SILENCE = 120.0  # seconds without a word, after which a node that runs a job is lost
_LONG_SILENCE = 900.0  # the same for one that may be copying files

_PIECE = 900  # bytes, which with its node's number keeps a line whole under srun
_PIECE_LINE = re.compile(rb"@(\d+)([+.])(.*)")  # the node, whether more follows, and the piece

_PACKAGE = Path(__file__).resolve().parents[1]
# What the agent imports, and what a job may: the probe and the workloads.
_SENT = (
    "*.py",
    "cluster/*.py",
    "execute/**/*.py",
    "hooks/*.py",
    "model/*.py",
    "repo/__init__.py",
    "repo/distributions.py",
    "repo/files.py",
    "workloads/**/*.py",
)


def boot_script() -> str:
    """What a node runs as `python -c`. It then waits for `agent_code` on standard input."""
    return Path(__file__).with_name("boot.py").read_text()


@functools.cache
def agent_code() -> bytes:
    """trainpace's code on one line, with spare libraries for a node that has none."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for pattern in _SENT:
            for file in _PACKAGE.glob(pattern):
                archive.write(file, f"own/{file.relative_to(_PACKAGE.parent)}")
        archive.write(pynvml.__file__, "spare/pynvml.py")
        for file in Path(psutil.__file__).parent.glob("*.*"):
            archive.write(file, f"spare/psutil/{file.name}")
    return base64.b64encode(packed.getvalue()) + b"\n"


def encode_message(node: int, message: Message) -> bytes:
    """What an agent writes for a reply or an event."""
    data = json.dumps(message).encode()
    return b"".join(
        b"@%d%s%s\n" % (node, b"+" if at + _PIECE < len(data) else b".", data[at : at + _PIECE])
        for at in range(0, len(data), _PIECE)
    )


class MessageReader:
    """Puts the agents' messages together again, however their streams were cut and merged."""

    def __init__(self) -> None:
        self.remarks: deque[str] = deque(maxlen=6)  # other lines: srun's, or a dying Python's
        self._unended: defaultdict[int, bytes] = defaultdict(bytes)
        self._pieces: defaultdict[int, list[bytes]] = defaultdict(list)

    def feed(self, stream: int, data: bytes) -> list[tuple[int, Message]]:
        """The messages that are now whole, each with its node."""
        *lines, self._unended[stream] = (self._unended[stream] + data).split(b"\n")
        messages = []
        for line in lines:
            if piece := _PIECE_LINE.fullmatch(line):
                node = int(piece[1])
                self._pieces[node].append(piece[3])
                if piece[2] == b".":
                    messages.append((node, json.loads(b"".join(self._pieces.pop(node)))))
            elif line.strip():
                self.remarks.append(line.decode(errors="replace").strip()[:300])
        return messages


class Transport(Protocol):
    """Carries bytes to and from the agents of one lease."""

    def send(self, data: bytes, nodes: Collection[int]) -> None:
        """To these agents at least. It may only be on its way once `receive` is called."""

    def receive(self, timeout: float) -> list[tuple[int, bytes]]:
        """What has come, with the stream that it came by. NodeLost once an agent is gone."""


class Agents:
    """The agents of one lease: requests to them, and their replies and events."""

    def __init__(
        self,
        transport: Transport,
        count: int,
        check: Callable[[], None],
        waiting: Callable[[], None] = lambda: None,
    ) -> None:
        """Sends them their code, and waits until all have started.

        `waiting` is called throughout that wait, and `check` throughout every wait. Either may
        raise to end it.
        """
        self.count = count
        self._transport, self._check = transport, check
        self._reader = MessageReader()
        self._replies: list[deque[Message]] = [deque() for _ in range(count)]
        self._events: list[Message] = []
        self._silence = [0.0] * count
        transport.send(agent_code(), range(count))
        while not all(self._replies):
            waiting()
            self._listen((), 0)
        self.greetings = [replies.popleft() for replies in self._replies]  # each describes its node
        self._reader.remarks.clear()

    def ask(self, action: str, nodes: Sequence[int], **arguments: Any) -> list[Any]:
        """Call a method of `Agent` on each of these nodes, and give what it returned."""
        self._request(action, nodes, arguments)
        return self._await(nodes, SILENCE if action in ("stop", "finish") else _LONG_SILENCE)

    def ask_each(self, action: str, arguments: Mapping[int, Message]) -> list[Any]:
        """The same, with arguments that differ by node."""
        for node in arguments:
            self._request(action, [node], arguments[node])
        return self._await(list(arguments), _LONG_SILENCE)

    def events(self, expected_from: Collection[int]) -> list[Message]:
        """What has happened, after a short wait if nothing has."""
        if not self._events:
            self._listen(expected_from, SILENCE)
        events, self._events = self._events, []
        return events

    def _request(self, action: str, nodes: Sequence[int], arguments: Message) -> None:
        request = {"do": action, "nodes": list(nodes), "with": arguments}
        self._transport.send(json.dumps(request).encode() + b"\n", nodes)

    def _await(self, nodes: Sequence[int], longest_silence: float) -> list[Any]:
        while silent := [node for node in nodes if not self._replies[node]]:
            self._listen(silent, longest_silence)
        replies = [self._replies[node].popleft() for node in nodes]
        for node, reply in zip(nodes, replies, strict=True):
            if reply["is"] != "reply":
                error = TrainpaceError if reply["is"] == "refusal" else NodeLost
                raise error(f"{self._name(node)}: {reply['text']}")
        return [reply["value"] for reply in replies]

    def _listen(self, expected_from: Collection[int], longest_silence: float) -> None:
        self._check()
        began = time.monotonic()
        try:
            received = self._transport.receive(POLL)
        except NodeLost as lost:
            raise NodeLost("; ".join(self._reader.remarks) or str(lost)) from None
        # Time in which trainpace itself was stopped is not the nodes' silence.
        waited = min(time.monotonic() - began, 2 * POLL)
        for node in expected_from:
            self._silence[node] += waited
        for stream, data in received:
            for node, message in self._reader.feed(stream, data):
                self._silence[node] = 0.0
                is_reply = message["is"] in ("reply", "refusal", "fault")
                (self._replies[node] if is_reply else self._events).append(message)
        for node in expected_from:
            if self._silence[node] > longest_silence:
                duration = format_duration(longest_silence)
                raise NodeLost(f"{self._name(node)} was silent for {duration}")

    def _name(self, node: int) -> str:
        return f"node {self.greetings[node]['name']}"


class PipeTransport:
    """The standard streams of one command, such as srun, that runs all the agents."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        # In a session of its own, so that Ctrl-C reaches trainpace alone, which ends it in order.
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
        )
        assert self.process.stdin
        assert self.process.stdout
        assert self.process.stderr
        self._input = self.process.stdin
        os.set_blocking(self._input.fileno(), False)
        self._selector = selectors.PollSelector()
        self._selector.register(self.process.stdout, selectors.EVENT_READ)
        self._selector.register(self.process.stderr, selectors.EVENT_READ)
        self._unsent = bytearray()
        self._has_ended = False

    def send(self, data: bytes, nodes: Collection[int]) -> None:
        if not self._unsent:
            self._selector.register(self._input, selectors.EVENT_WRITE)
        self._unsent += data

    def receive(self, timeout: float) -> list[tuple[int, bytes]]:
        received = []
        had_ended = self._has_ended
        for key, _ in self._selector.select(0 if had_ended else timeout):
            if key.fileobj is self._input:
                self._write()
            elif data := os.read(key.fd, 1 << 16):
                received.append((key.fd, data))
            else:
                self._selector.unregister(key.fd)
                self._has_ended = True
        if had_ended and not received:  # its last words have been read
            raise NodeLost("its agent has ended")
        return received

    def close(self) -> None:
        """Closes the agents' input, on which they end, and waits for that."""
        try:
            self.process.communicate(timeout=PARTING)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            try:
                del self._unsent[: os.write(self._input.fileno(), self._unsent[: 1 << 16])]
            except BrokenPipeError:
                self._unsent.clear()
        if not self._unsent:
            self._selector.unregister(self._input)
