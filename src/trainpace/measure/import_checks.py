"""Holds what a job imported against the packages that its side was to have."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainpace.dependencies.installer import NotInstalled
from trainpace.dependencies.layers import Layer
from trainpace.dependencies.pins import Pin, PinChange, PinDifference
from trainpace.measure.task import Variant
from trainpace.model.comparison import Result
from trainpace.model.errors import first_few
from trainpace.model.packages import DEPENDENCIES, Packages, merged
from trainpace.model.round import BASE, HEAD
from trainpace.model.run import Run

_NO_RECORD = (
    "no Python of the job told what it imports, as happens in a container, under `python -S`, and "
    "where a Python that is named by its path runs with -I or a PYTHONPATH of its own"
)
_HOW_TO_MEASURE = (
    "to measure it, build each side's environment and give --base-env and --head-env, or name "
    "releases with --base-with and --head-with"
)


@dataclass(frozen=True)
class Equipped:
    """What one variant was given."""

    variant: Variant
    layer: Layer
    asked: Sequence[str]  # the names of what it must have
    pins: Mapping[str, Pin]  # that it was to have, whether or not they were installed

    @property
    def releases(self) -> Packages:
        return self.layer.installed.releases

    @property
    def asked_text(self) -> str:
        return first_few([f"{name} {self.releases[name]}" for name in self.asked])

    def lacks(self, name: str) -> bool:
        """Whether it has no release at all of a package that it pins."""
        return name in self.pins and name not in self.releases


@dataclass(frozen=True)
class EquippedPair:
    """A head with its base, if it has one that can run."""

    sides: Mapping[str, Equipped]  # by BASE and HEAD
    difference: PinDifference
    failure: str = ""  # why not all of their pins were installed


@dataclass
class _Findings:
    """What the imports of one case show of its changed pins."""

    unmeasured: dict[str, list[str]] = field(default_factory=dict)  # the changes, by the reason
    caveats: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def check_asked(side: Equipped, run: Run) -> None:
    """Raise unless the run's imports are known, and agree with what was asked for."""
    name = side.variant.side
    if run.packages is None:
        raise NotInstalled(f"cannot tell whether {name} ran with {side.asked_text}: {_NO_RECORD}")
    for package in side.asked:
        release = side.releases[package]
        if (imported := run.packages.get(package, release)) != release:
            raise NotInstalled(
                f"{name} imported {package} {imported}, not {release}. If the command starts "
                "another environment, name that with --base-env and --head-env; if it puts a copy "
                "of its own on the path, take that off"
            )


def review(
    pair: EquippedPair, results: Sequence[Result], runs: Mapping[Variant, Sequence[Run]]
) -> tuple[list[Result], list[str]]:
    """All results, with what the pair's imports show about those of its case; and notes."""
    case = pair.sides[HEAD].variant.case.name
    records = {
        label: [run.packages for run in runs[side.variant] if run.status == "ok"]
        for label, side in pair.sides.items()
    }
    if not (records.get(BASE) and records[HEAD]):
        return list(results), list(_lacking(pair))
    findings = _Findings()
    notes: list[str] = []
    for file, why in pair.difference.unread.items():
        findings.unmeasured.setdefault(why, []).append(f"the change to {file}")
    if None not in records[BASE] + records[HEAD]:
        imported = {label: merged(each) for label, each in records.items()}
        _find(findings, pair, imported)
        notes += _conflicts(pair, imported)
    elif pair.difference.changes:
        findings.unmeasured[_NO_RECORD] = list(map(str, pair.difference.changes))
    if findings.unused:
        notes.append(f"{case} does not import {first_few(findings.unused)}")
    results = [_with_findings(r, findings) if r.case == case and r.speed else r for r in results]
    if findings.unmeasured:
        parts = (f"{first_few(what)}: {why}" for why, what in findings.unmeasured.items())
        cause = f"{'; '.join(parts)}; {_HOW_TO_MEASURE}"
        results.append(Result(case, DEPENDENCIES, "inconclusive", cause=cause))
    return results, notes


def _find(findings: _Findings, pair: EquippedPair, imported: Mapping[str, Packages]) -> None:
    before, after, sides = imported[BASE], imported[HEAD], pair.sides.values()
    asked = [name for side in sides for name in side.asked]
    used = {*before, *after}
    findings.unused += (name for name in dict.fromkeys(asked) if name not in used)
    for change in pair.difference.changes:
        if change.name in used:
            if reason := _why_unmeasured(change, pair, imported, change.name in asked):
                findings.unmeasured.setdefault(reason, []).append(str(change))
            elif change.name not in asked and before.get(change.name) == after.get(change.name):
                release = f"{change.name} {before[change.name]}"
                findings.caveats.append(f"both sides ran {release}, though their pins differ")
        elif pair.failure and any(side.lacks(change.name) for side in sides):
            # The job may import it wherever it is installed.
            findings.caveats.append(f"{change} was not installed, and the job ran without it")
        else:
            findings.unused.append(str(change))
    if before == after:
        one_sided = (name for name in asked if asked.count(name) == 1 and name in used)
        findings.caveats += (f"both sides ran {name} {before[name]}" for name in one_sided)
    if others := [change for change in pair.difference.elsewhere if change.name in used]:
        findings.caveats.append(
            f"{first_few(list(map(str, others)))} in {others[0].file} was not measured; "
            "--base-with and --head-with can"
        )


def _why_unmeasured(
    change: PinChange, pair: EquippedPair, imported: Mapping[str, Packages], is_asked: bool
) -> str:
    name = change.name
    for label, side in pair.sides.items():
        pin, release = side.pins.get(name), imported[label].get(name)
        if pin is None or release is None:
            continue
        if pin.requirement is None:
            return f"{change.file} leaves open which release the {label} would install"
        is_ours = name in side.layer.names and release == side.releases[name]
        if not (is_ours or pin.requirement.is_met_by(release)):
            return pair.failure or f"the {label} imported {name} {release} from another place"
    is_one_sided = not (is_asked or (change.base and change.head))
    if is_one_sided and imported[BASE].get(name) == imported[HEAD].get(name):
        label = HEAD if change.base else BASE
        return f"the {label} does not ask for it, but imported the environment's copy"
    return ""


def _with_findings(result: Result, findings: _Findings) -> Result:
    left_out = [change for changes in findings.unmeasured.values() for change in changes]
    warnings = [f"its results leave out {first_few(left_out)}"] if left_out else []
    return replace(
        result,
        warnings=(*result.warnings, *warnings, *findings.caveats),
        caveats=(*result.caveats, *findings.caveats),
    )


def _lacking(pair: EquippedPair) -> Iterator[str]:
    """What may be why a side did not run."""
    if pair.failure:
        yield pair.failure
        return
    for label, side in pair.sides.items():
        if names := list(filter(side.lacks, side.pins)):
            yield (
                f"the {label} did not get {first_few(names)}, which is optional and not in the "
                f"environment; --{label}-with installs it"
            )


def _conflicts(pair: EquippedPair, imported: Mapping[str, Packages]) -> Iterator[str]:
    """An installer lets a package break the requirements of those that it was not asked about."""
    for label, side in pair.sides.items():
        for user in imported[label] if side.layer.own else ():
            for needed in side.layer.installed.requirements_of(user):
                release = side.releases.get(needed.name)
                if needed.name in side.layer.own and not needed.is_met_by(release):
                    yield f"{user} requires {needed}, and the {label} has {release}"
