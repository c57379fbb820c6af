"""Makes a call on a cloud cluster, and brings its runs and its result home."""

import contextlib
import re
import tempfile
import time
import typing
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

from trainpace.cloud import NODE_PYTHON, event_log
from trainpace.cloud.cluster_file import ClusterFile, make_launch_config, read_cluster_file
from trainpace.cloud.ec2 import Ec2
from trainpace.cloud.head import EVENT_TYPES
from trainpace.cloud.lifecycle import CloudCluster
from trainpace.cloud.payload import RemoteCall, linked_paths, write_payload
from trainpace.execute.cleanup import unwinding_on_termination
from trainpace.execute.logfile import LogFile, log_stem
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import Usage
from trainpace.model.options import Activity, Options, Progress
from trainpace.model.round import StoredReport
from trainpace.model.units import format_duration
from trainpace.repo.occasion import current_occasion
from trainpace.store.rows import StoredRun
from trainpace.store.serialise import load
from trainpace.store.store import RunQueue, Store, create_store

T = TypeVar("T")

_DEFAULT_LIMIT = 7200.0  # seconds, for a command with no budget
_SETUP_ALLOWANCE = 3600.0  # seconds beyond the budget, for starting nodes and building
_LONGEST_OUTAGE = 300.0  # seconds without a connection, after which the run is given up
_LASTING_CONNECTION = 30.0  # seconds; one this long has worked, even with nothing to tell
_FIRST_TRIES = 3  # to reach a head that has never answered
_LOG_PATH = re.compile(r"(?<!\S)/\S+\.log\b")


@dataclass(frozen=True)
class ClusterWork(Generic[T]):
    """What a cluster gave, and what it cost."""

    parts: list[T]  # what a generator yielded, or a function's one result
    usage: Usage
    notes: list[str]
    error: TrainpaceError | None = None  # why it ended early


def run_on_cluster(call: RemoteCall[T], limit: float | None, image: str | None) -> T:
    """A function's result, with the cluster's usage and notes."""
    work = work_on_cluster(call, limit, image)
    if work.error or not work.parts:
        raise work.error or TrainpaceError("the head sent no result")
    return typing.cast(T, _completed(work.parts[-1], work, call.options))


def checked_request(options: Options, limit: float | None) -> tuple[ClusterFile, float]:
    """The cluster's file and its time limit. It asks AWS nothing."""
    assert options.cluster
    file = read_cluster_file(options.cluster, options.folder)
    if options.on == "slurm" or options.address:
        raise TrainpaceError("--cluster starts its own Ray cluster; leave out --on and --address")
    return file, _time_limit(limit, options.budget)


def work_on_cluster(call: RemoteCall[T], limit: float | None, image: str | None) -> ClusterWork[T]:
    """On the cluster that `call.options.cluster` describes, for at most `limit` seconds.

    Every mistake that can be found here is raised before anything is paid for. Later trouble is
    the `error` of what had been done by then.
    """
    options, project, progress = call.options, call.project, call.options.progress
    file, limit = checked_request(options, limit)
    _check_call(call, file)
    links = linked_paths(project, call.suite)
    store = create_store(options, project.root)
    store.location.logs.mkdir(parents=True, exist_ok=True)
    given = (options.output, options.cache_dir, file.config["auth"].get("ssh_private_key"))
    not_code = [Path(path).resolve() for path in (*store.location.own_paths(), *given) if path]
    with unwinding_on_termination(), tempfile.TemporaryDirectory(prefix="trainpace-") as folder:
        scratch = Path(folder)
        notes = write_payload(call, list(links), not_code, scratch / "payload.tar")
        launch = make_launch_config(file, limit, image, links, scratch)
        for node_config in file.node_configs:
            for mistake in Ec2(file.region).lacks(node_config):
                raise TrainpaceError(f"{file.path}: {mistake}")
        notes += launch.notes
        for note in notes:
            progress.say(note)
        cluster = CloudCluster(launch, scratch, store.location.logs, progress.say)
        events = EventStream(cluster, store, progress, call.result_type)
        progress.show(Activity("setting up"))
        error = None
        try:
            with cluster.running():
                cluster.upload(scratch / "payload.tar", event_log.PAYLOAD)
                events.follow()
        except TrainpaceError as failure:
            error = failure
        finally:  # after a signal too, the comparisons that were finished keep their reports
            notes += filter(None, [cluster.warning])
            work = ClusterWork(events.parts, cluster.meter.usage(), notes, error)
            _store_reports(events.reports, work, call, store)
    store.trim_logs()
    return work


def _store_reports(
    reports: list[StoredReport], work: ClusterWork[T], call: RemoteCall[T], store: Store
) -> None:
    here = current_occasion(call.project.repo)  # the head knows nothing of this job's pull request
    with contextlib.closing(RunQueue(store)) as queue:
        for stored in reports:
            report = _completed(stored.report, work, call.options)
            # Each of several reports would claim the whole cluster's usage as its own.
            report = report if len(reports) == 1 else replace(report, usage=None)
            occasion = replace(stored.occasion, branch=here.branch, pull_request=here.pull_request)
            queue.add(replace(stored, report=report, occasion=occasion))


def _completed(result: Any, work: ClusterWork[T], options: Options) -> Any:
    """With what only this machine knows."""
    command = {"command": options.command_line} if hasattr(result, "command") else {}
    return replace(result, usage=work.usage, notes=(*result.notes, *work.notes), **command)


def _time_limit(given: float | None, budget: float | None) -> float:
    if given and budget and given <= budget:
        raise TrainpaceError(
            f"--cluster-time {format_duration(given)} leaves no time for set-up beside "
            f"--budget {format_duration(budget)}"
        )
    return given or (budget + _SETUP_ALLOWANCE if budget else _DEFAULT_LIMIT)


def _check_call(call: RemoteCall[T], file: ClusterFile) -> None:
    options, project = call.options, call.project
    if project.suite_in_root is None:
        raise TrainpaceError(f"with --cluster, the suite must be inside {project.root}")
    if Path.home().resolve().is_relative_to(project.root):
        raise TrainpaceError(f"--cluster would send all of {project.root}; run it in a project")
    for case in call.suite.cases:
        if options.selects(case.name) and case.nodes > file.max_workers:
            raise TrainpaceError(
                f"{case.name} needs {case.nodes} nodes, and {file.path} allows "
                f"{file.max_workers}; raise max_workers, or choose cases with -k"
            )


class _Disconnect(Exception):
    """The result has come, or a line was missed and must be asked for again."""


class EventStream:
    """Follows the head's event log: shows its progress, and stores its runs, rounds and logs."""

    def __init__(
        self, cluster: CloudCluster, store: Store, progress: Progress, result_type: type
    ) -> None:
        self.reports: list[StoredReport] = []  # to be stored once the cluster's usage is known
        self.parts: list[Any] = []  # what a generator has yielded, or a function's one result
        self._cluster, self._store, self._progress = cluster, store, progress
        self._types = EVENT_TYPES | {"result": result_type, "part": result_type}
        self._queue = RunQueue(store)
        self._next_line = 0
        self._connected = False
        self._logs: dict[str, str] = {}  # their paths here, by their paths on the head
        self._result: object = None

    def follow(self) -> Any:
        """Until the result comes, connecting again as often as it takes."""
        launcher, give_up, tries = self._cluster.launcher, None, 0
        with contextlib.closing(self._queue):
            while True:
                self._connected, first_line, began = False, self._next_line, time.monotonic()
                command = f"{NODE_PYTHON} -m {event_log.__name__} {first_line}"
                with contextlib.suppress(_Disconnect):
                    launcher.run("exec", [command], self._cluster.check, self._take)
                if self._result is not None:
                    return self._result
                now, tries = time.monotonic(), tries + 1
                lasted = self._connected and now - began > _LASTING_CONNECTION
                if lasted or self._next_line > first_line:
                    give_up = now + _LONGEST_OUTAGE
                    self._progress.say("lost the connection to the head, where the run goes on")
                elif now > give_up if give_up else tries >= _FIRST_TRIES:
                    raise TrainpaceError(f"cannot reach trainpace on the head:{launcher.details()}")

    def _take(self, line: bytes) -> bool:
        """Whether the line is an event."""
        self._connected |= event_log.CONNECTED in line
        event = event_log.decode_event(line)
        if event is None:
            return False
        number, kind, plain = event
        if number != self._next_line:
            raise _Disconnect
        self._next_line += 1
        if kind != "log":
            plain = self._with_local_logs(plain)
        try:
            value = load(self._types[kind], plain)
        except (ValueError, KeyError, TypeError) as error:
            raise TrainpaceError(f"the head sent what trainpace cannot read: {error}") from None
        self._handle(kind, value)
        return True

    def _handle(self, kind: str, value: Any) -> None:
        match kind:
            case "say":
                self._progress.say(value)
            case "show":
                self._progress.show(value)
            case "log":
                self._keep_log(*value)
            case "run":
                self._keep_run(value)
            case "round":
                self._queue.add(value)
            case "report":
                self.reports.append(value)
            case "error":
                raise TrainpaceError(value)
            case "part":
                self.parts.append(value)
            case "result" | "end":
                self.parts += [value] if kind == "result" else []
                self._result = value
                raise _Disconnect

    def _with_local_logs(self, plain: Any) -> Any:
        """A JSON value, with each log that its strings name where that is on this machine."""
        match plain:
            case str():
                return _LOG_PATH.sub(lambda path: self._logs.get(path[0], path[0]), plain)
            case list():
                return list(map(self._with_local_logs, plain))
            case dict():
                return {key: self._with_local_logs(value) for key, value in plain.items()}
        return plain

    def _keep_log(self, remote_path: str, text: str) -> None:
        name = Path(remote_path).name
        if name == "setup.log":
            name = f"{datetime.now():%Y%m%d-%H%M%S}-setup-{Path(remote_path).parent.name}.log"
        path = self._store.location.logs / name
        if path.exists():  # the head has no say over other files here
            path = self._store.location.logs / f"{log_stem('head', '')}.log"
        with contextlib.closing(LogFile(path)) as log:
            log.write(text.encode(errors="surrogateescape"))
        self._logs[remote_path] = str(path)

    def _keep_run(self, stored: StoredRun) -> None:
        if stored.run.log not in self._logs.values():  # the head has no say over other files here
            stored = replace(stored, run=replace(stored.run, log=None))
        self._queue.add(stored)
        end = stored.context.time.timestamp()
        self._cluster.meter.add_launch(end - stored.run.seconds, end)
