"""On the head node: unpacks the payload, makes the call, and writes what happens to the event log.

event_log.py starts this as a program.
"""

import contextlib
import importlib
import importlib.metadata
import json
import os
import re
import subprocess
import tarfile
import tempfile
import threading
import typing
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainpace.cloud.event_log import (
    LOG_FILE,
    PAYLOAD,
    PROJECT_FOLDER,
    encode_event,
    link_source,
)
from trainpace.logs.lines import ANSI_ESCAPE
from trainpace.model.errors import TrainpaceError
from trainpace.model.options import Activity, Options, Progress
from trainpace.model.round import Round, StoredReport
from trainpace.repo import venv
from trainpace.repo.files import link_into
from trainpace.store.database import Location
from trainpace.store.rows import StoredRun
from trainpace.store.serialise import dump, load
from trainpace.store.store import Store

# What each kind of event holds. A "result" is of the type that the function returns, and a "part"
# of the type that it yields.
EVENT_TYPES: dict[str, Any] = {
    "say": str,
    "show": Activity,
    "log": tuple[str, str],  # its path on the head, and its text
    "run": StoredRun,
    "round": Round,
    "report": StoredReport,
    "error": str,
    "end": bool,  # in place of a result, after a generator's last part
}

_FOLDER = LOG_FILE.parent
_CACHE = _FOLDER.resolve() / "cache"
_MAX_LOG_BYTES = 34 << 20  # above the bound on a launch's log
_MAX_FAILED_WORKERS = 3  # before any has worked; by then the cluster file is at fault
_STATE_CHANGE = re.compile(r"Update instance (\w+)->(\w+) \(.*?type=([^,]*),")
_LAUNCH_REFUSED = re.compile(r"Failed to launch \d+ nodes of type (.*?): (.*)")
_TRACEBACK_FRAME = re.compile(r'\s*File ".*", line \d+')
_RAYS_NOISE = re.compile(r"!!!$|Full traceback|SSH command failed|update-failed")


@dataclass(frozen=True)
class HeadRequest:
    """The call that the head is to make. It travels in the payload, as JSON."""

    module: str
    function: str
    arguments: Mapping[str, Any]
    options: Mapping[str, Any]
    folder: str  # to run in, from the project's root
    environment: Mapping[str, str]
    links: list[str]  # the suite's, from the project's root
    wheels: Mapping[str, str]  # their paths in the payload, by the option that names each

    def to_json(self) -> str:
        def plain(value: object) -> object:
            return str(value) if isinstance(value, Path) else dump(value)

        return json.dumps(vars(self), default=plain)


def work() -> None:
    with tarfile.open(Path(PAYLOAD).expanduser()) as payload:
        payload.extraction_filter = lambda member, _: member  # the user's own files, links and all
        payload.extractall(_FOLDER)
    request = HeadRequest(**json.loads((_FOLDER / "request").read_bytes()))
    project = Path(PROJECT_FOLDER).expanduser()
    for number, path in enumerate(request.links):
        link_into(Path(link_source(number)).expanduser(), project / path)
    os.environ.update(request.environment)
    os.chdir(project / request.folder)
    function = getattr(importlib.import_module(request.module), request.function)
    store = str(_FOLDER / "store")
    events = EventWriter(Store(Location.of(store)))
    settings = _load_values(Options, request.options)
    settings |= {"on": "ray", "address": "auto", "store": store, "cache_dir": _CACHE}
    try:
        for option, wheel in request.wheels.items():
            events.say(f"installing {Path(wheel).name}")
            settings[option] = _install_wheel(_FOLDER / wheel)
        options = Options(**settings, progress=events)
        with events.sending_what_is_stored():
            result = function(options=options, **_load_values(function, request.arguments))
            ending = "result", result
            if isinstance(result, Iterator):
                for part in result:
                    events.write_part(part)
                ending = "end", True
    except (TrainpaceError, OSError) as error:
        events.write("error", str(error))
    else:
        events.write(*ending)


def _load_values(annotated: Any, plain: Mapping[str, Any]) -> dict[str, Any]:
    """A function's arguments or a dataclass's fields, from JSON, by their annotations."""
    types = typing.get_type_hints(annotated)
    return {name: load(types[name], value) for name, value in plain.items()}


def _install_wheel(wheel: Path) -> Path:
    """Gives an environment beside the wheel, that has it in front of the node's own packages.

    From there it goes on to the workers as a build does.
    """
    folder = wheel.with_name("env")
    venv.create(folder, venv.callers_python(folder, ""), with_pip=False)
    # pip would take the node's copy of the same version for this one.
    _pip_install(folder, wheel, "--ignore-installed", "--no-deps")
    (installed,) = importlib.metadata.distributions(path=[str(venv.site_folder(folder))])
    if installed.requires:
        _pip_install(folder, wheel)
    return folder


def _pip_install(folder: Path, wheel: Path, *flags: str) -> None:
    command = [f"{folder}/bin/python", "-m", "pip", "install", "--disable-pip-version-check"]
    done = subprocess.run([*command, *flags, wheel], capture_output=True, text=True, check=False)
    if done.returncode:
        raise TrainpaceError(f"cannot install {wheel.name}: {done.stderr.strip()[-1000:]}")


class EventWriter(Progress):
    """Writes the event log: progress, and all that the head's store gains, with its logs."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.RLock()
        self._written: Counter[str] = Counter()  # events, by kind
        self._sent_logs: set[Path] = set()

    def say(self, text: str) -> None:
        self.write("say", text)

    def show(self, activity: Activity) -> None:
        self.write("show", activity)

    def write(self, kind: str, value: object) -> None:
        with self._lock, LOG_FILE.open("ab") as file:
            file.write(encode_event(self._written.total(), kind, dump(value)))
            self._written[kind] += 1

    def write_part(self, part: object) -> None:
        """After the runs and logs that it rests on."""
        with self._lock:
            self._send_new_records()
            self.write("part", part)

    @contextlib.contextmanager
    def sending_what_is_stored(self) -> Iterator[None]:
        """As soon as it is stored, so that no ending of the cluster can lose it."""
        done = threading.Event()

        def watch() -> None:
            rays_folder = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray")
            autoscaler = AutoscalerLog(rays_folder / "session_latest/logs")
            while not done.wait(0.5):
                self._send_new_records()
                for kind, text in autoscaler.new_events():
                    self.write(kind, text)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with self._lock:
                self._send_new_records()
                self._send_logs()

    def _send_new_records(self) -> None:
        with self._lock:
            for stored in self._store.entries(after=self._written["run"]):
                self._send_logs(named_in=f"{stored.run.log} {stored.run.ranks} {stored.run.cause}")
                self.write("run", stored)
            for round in self._store.rounds(after=self._written["round"]):
                self.write("round", replace(round, runs=()))  # they go singly, and name it
            for report in self._store.reports(after=self._written["report"]):
                self.write("report", report)

    def _send_logs(self, named_in: str | None = None) -> None:
        """Each once, so only when it is complete: its run is stored, or the work is over."""
        logs = {*self._store.location.logs.glob("*.log"), *_CACHE.glob("builds/*/setup.log")}
        for log in sorted(logs - self._sent_logs):
            if named_in is None or str(log) in named_in:
                self._sent_logs.add(log)
                with log.open("rb") as file:
                    file.seek(max(log.stat().st_size - _MAX_LOG_BYTES, 0))
                    self.write("log", (str(log), file.read().decode(errors="surrogateescape")))


class AutoscalerLog:
    """Why workers do not come, which only the logs in Ray's `folder` tell."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes_read = self._failures = 0
        self._one_works = False
        self._refused_types: set[str] = set()

    def new_events(self) -> Iterator[tuple[str, str]]:
        """An "error" ends the run: Ray would replace workers that cannot be set up without end."""
        lines = self._new_lines()
        for kind, cause in _LAUNCH_REFUSED.findall(lines):
            if kind not in self._refused_types:
                self._refused_types.add(kind)
                yield "say", f"AWS started no node of type {kind}; Ray will try again: {cause}"
        for old, new, kind in _STATE_CHANGE.findall(lines):
            if (old, new) == ("RAY_INSTALLING", "RAY_RUNNING"):
                self._one_works = True
            elif new == "RAY_INSTALL_FAILED":
                self._failures += 1
                if self._failures >= _MAX_FAILED_WORKERS and not self._one_works:
                    yield "error", f"{self._failures} workers could not be set up:{self._tail()}"
                else:
                    yield "say", f"a node of type {kind} could not be set up; Ray will replace it"

    def _new_lines(self) -> str:
        try:
            with (self._folder / "monitor.log").open("rb") as log:
                log.seek(self._bytes_read)
                lines = log.read().rpartition(b"\n")[0]
        except OSError:
            return ""
        self._bytes_read += len(lines)
        return lines.decode(errors="replace")

    def _tail(self) -> "OutputTail":
        tail = OutputTail()
        with contextlib.suppress(OSError):
            for line in (self._folder / "monitor.out").read_bytes()[-50_000:].splitlines():
                if not re.search(rb"\t(V*INFO|SUCC) ", line):
                    tail.add(plain_text(line))
        return tail


class OutputTail:
    """The end of what Ray prints while it sets up a node, cut down to what explains a failure."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=20)
        self._in_frame = False

    def add(self, text: str) -> None:
        """Without the frames of tracebacks: Ray's own would push out the cause."""
        is_source_line = self._in_frame and text.startswith("    ")
        self._in_frame = is_source_line or bool(_TRACEBACK_FRAME.match(text))
        text = text[:300]
        if text and not (self._in_frame or _RAYS_NOISE.search(text) or text in self._lines):
            self._lines.append(text)

    def __str__(self) -> str:
        return "".join(f"\n  {line}" for line in self._lines)


def plain_text(line: bytes) -> str:
    """A line as a terminal would show it, without colours."""
    return ANSI_ESCAPE.sub("", line.decode(errors="replace")).rstrip().rpartition("\r")[2]


if __name__ == "__main__":
    work()
