"""scale --stored: curves from the main line's stored runs. Nothing is launched."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainpace.model.case import fewest_first, parse_topology, without_topology
from trainpace.model.errors import TrainpaceError
from trainpace.model.history import from_microseconds
from trainpace.model.metric import SPEEDS
from trainpace.model.options import Options
from trainpace.model.outcomes import Curve, Scaling, ScalingOverrides
from trainpace.model.units import short_commit
from trainpace.repo.git import CommitOrder
from trainpace.stats.scaling import ScalingSamples, SizeRuns
from trainpace.store.store import Store, open_store
from trainpace.suite.project import Project

_LOOKED_FOR = "cases whose names differ only in nodes= and devices=, or in a 1n8g or an N1C8"

_Bases = dict[
    int, tuple[str, ...]
]  # for each run that finished, its speeds that are the hooks' own


@dataclass(frozen=True, order=True)
class _Stored:
    """A stored run of one size."""

    rank: int  # of its version, in git's order
    time: int  # microseconds
    run: int
    case: str
    machine: str
    commit: str | None

    @property
    def day(self) -> str:
        return from_microseconds(self.time).date().isoformat()

    @property
    def version(self) -> str:
        """Runs with no commit are taken to be of one code if they are of one day."""
        return self.commit or self.day


def stored_scaling(
    options: Options | None = None,
    overrides: ScalingOverrides | None = None,
    last: int = 1,
    instead_of: Path | None = None,
) -> Scaling:
    """Each curve at the `last` newest commits that have two of its sizes. `instead_of` is a suite
    that was not found."""
    options = options or Options()
    project = Project.find(options)
    store, order = open_store(options, project.root), CommitOrder(project.repo)
    curves = stored_curves(store, order, options, overrides, last) if store else []
    no_suite = f"there is no {instead_of.name}" if instead_of else None
    if not curves:
        chosen = " that -k and --machine choose" if options.keywords or options.machine else ""
        problem = f"the main line's history{chosen} has no speeds of {_LOOKED_FOR}"
        advice = "write a suite with a devices axis, or import results"
        raise TrainpaceError(f"{no_suite}, and {problem}; {advice}" if no_suite else problem)
    notes = [f"{no_suite}, so these are stored runs"] if no_suite else []
    if last > 1:
        notes.append(f"up to {last} commits are pooled, so an interval also holds their changes")
    return Scaling(tuple(curves), notes=tuple(notes))


def stored_curves(
    store: Store,
    order: CommitOrder,
    options: Options,
    overrides: ScalingOverrides | None = None,
    last: int = 1,
) -> list[Curve]:
    by_curve: dict[str, set[_Stored]] = defaultdict(set)
    bases: _Bases = {}
    for track in store.tracks(
        lambda case: parse_topology(case) is not None,
        lambda metric: metric in SPEEDS,
        options.machine or None,
    ):
        kept = track.take(~track.excluded)
        by_curve[without_topology(track.case)].update(
            _Stored(0, time, run, track.case, track.machine, commit)
            for time, run, commit in zip(
                kept.times.tolist(), kept.runs.tolist(), kept.commits, strict=True
            )
        )
        hooked = () if track.basis == "log" else (track.metric,)
        for run in kept.runs[kept.usable].tolist():
            bases[run] = bases.get(run, ()) + hooked
    return [
        _curve(store, name, chosen, overrides, leaves_out)
        for name, runs in sorted(by_curve.items())
        if any(options.selects(case) for case in {run.case for run in runs})
        for chosen, leaves_out in _belonging_together(_newest_first(runs, order), bases, last)
    ]


def _newest_first(runs: Collection[_Stored], order: CommitOrder) -> list[_Stored]:
    """By git, so that a later run of an old commit does not pass for the newest code."""
    names = order.names(run.commit for run in runs if run.commit)
    by_time = [replace(run, commit=names.get(run.commit or "")) for run in sorted(runs)]
    versions = list(dict.fromkeys(run.version for run in by_time))
    ranks = {versions[index]: rank for rank, index in enumerate(order.arrange(versions))}
    return sorted((replace(run, rank=ranks[run.version]) for run in by_time), reverse=True)


def _belonging_together(
    runs: Sequence[_Stored], bases: _Bases, last: int
) -> Iterator[tuple[list[_Stored], bool]]:
    """A curve for each machine, and whether runs of another basis were left out of it.

    Bases never mix. Machines, and then commits, do only if there is no other way.
    """
    machines = filter(_has_two_sizes, _grouped(runs, lambda run: run.machine))
    for of_machine in list(machines) or filter(_has_two_sizes, [runs]):
        newest_first = dict.fromkeys(bases[run.run] for run in of_machine if run.run in bases)
        of_bases = (  # a crash has no basis
            [run for run in of_machine if bases.get(run.run, basis) == basis]
            for basis in newest_first or [()]
        )
        if of_basis := next(filter(_has_two_sizes, of_bases), None):
            chosen = _of_newest_versions(of_basis, last)
            yield chosen, chosen != _of_newest_versions(of_machine, last)


def _of_newest_versions(runs: Sequence[_Stored], last: int) -> list[_Stored]:
    versions = list(filter(_has_two_sizes, _grouped(runs, lambda run: run.version)))[:last]
    for of_case in () if versions else _grouped(runs, lambda run: run.case):
        versions += _grouped(of_case, lambda run: run.version)[:last]
    return [run for version in versions for run in version]


def _grouped(runs: Sequence[_Stored], key: Callable[[_Stored], Hashable]) -> list[list[_Stored]]:
    groups: dict[Hashable, list[_Stored]] = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _has_two_sizes(runs: Sequence[_Stored]) -> bool:
    return len({run.case for run in runs}) > 1


def _curve(
    store: Store,
    name: str,
    runs: list[_Stored],
    overrides: ScalingOverrides | None,
    leaves_out: bool,
) -> Curve:
    sizes = []
    for case in fewest_first(sorted({run.case for run in runs})):
        entries = (store.entry(run.run) for run in runs if run.case == case)
        topology = parse_topology(case) or (1, 1)
        whole = [entry.run for entry in entries if entry]
        sizes.append(SizeRuns(case, topology, whole))
    curve, newest = ScalingSamples(sizes, overrides).curve(name), max(runs)
    machines = sorted({run.machine for run in runs})
    versions = _grouped(runs, lambda run: run.version)
    warnings = []
    if leaves_out:
        warnings.append(
            "runs timed by step hooks and by the log differ in kind, so some are left out"
        )
    if len(machines) > 1:
        warnings.append(f"its sizes ran on different machines: {'; '.join(machines)}")
    if not any(map(_has_two_sizes, versions)):
        warnings.append("no two of its sizes ran at one commit, so a change of code may be in this")
    about = [short_commit(newest.commit), newest.day]
    about += [f"with {len(versions) - 1} earlier"] if len(versions) > 1 else []
    about += machines if len(machines) == 1 and machines != ["unknown"] else []
    source = ", ".join(filter(None, about))
    return replace(curve, warnings=(*curve.warnings, *warnings), source=source)
