"""Gives each side of a comparison its own packages, and checks that the job ran with them.

A side gets what --base-with or --head-with asks for, and its revision's pins where the two
revisions pin a package differently. The first must hold, or the command fails. Of the second, what
the job's imports do not bear out is reported as not measured.
"""

import functools
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainpace.dependencies.installed import Installed
from trainpace.dependencies.installer import NotInstalled, why_not_for_pins
from trainpace.dependencies.layers import Layer, Layers
from trainpace.dependencies.pins import Pin, PinChange, PinDifference, Pins, may_differ
from trainpace.dependencies.requirement import Requirement, holds
from trainpace.measure.comparison import Matchup
from trainpace.measure.session import Session
from trainpace.measure.task import Variant
from trainpace.model.case import Case
from trainpace.model.comparison import Result
from trainpace.model.errors import first_few
from trainpace.model.options import Activity
from trainpace.model.packages import DEPENDENCIES, Packages, merged
from trainpace.model.run import Run
from trainpace.repo.worktree import Snapshot

_NO_RECORD = (
    "no Python of the job told what it imports, as happens in a container, under `python -S`, and "
    "where a Python that is named by its path runs with -I or a PYTHONPATH of its own"
)
_HOW_TO_MEASURE = (
    "to measure it, build each side's environment and give --base-env and --head-env, or name "
    "releases with --base-with and --head-with"
)


@dataclass(frozen=True)
class Wanted:
    """The packages that one side is to have."""

    asked: Sequence[Requirement] = ()
    files: Snapshot | None = None  # the revision whose pins it gets
    is_prebuilt: bool = False  # its environment is the user's own for this side, pins and all


@dataclass(frozen=True)
class _Equipped:
    """What one variant was given."""

    variant: Variant
    layer: Layer
    asked: Sequence[str]  # names
    pins: Mapping[str, Pin]
    failure: str = ""  # why not all of its pins were installed

    def lacks(self, name: str) -> bool:
        """Whether it has no release at all of a package that it pins."""
        return name in self.pins and name not in self.layer.installed.releases


@dataclass(frozen=True)
class _Pair:
    base: _Equipped | None
    head: _Equipped
    difference: PinDifference

    @property
    def sides(self) -> list[tuple[str, _Equipped]]:
        return [*([("base", self.base)] if self.base else []), ("head", self.head)]


@dataclass
class _Findings:
    """What the imports of one case show of its changed pins."""

    unmeasured: dict[str, list[str]] = field(default_factory=dict)  # the changes, by the reason
    caveats: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


class Upgrade:
    """The packages of the two sides of one comparison."""

    def __init__(
        self,
        session: Session,
        base: Wanted,
        head: Wanted,
        ends: tuple[Snapshot, Snapshot] | None = None,
    ) -> None:
        """Each side also gets its pins of the packages that the `ends` of a search differ in."""
        self._session, self._base, self._head = session, base, head
        self._ends = ends if ends and may_differ(*ends) else None
        self._has_pins = bool(
            session.options.pins
            and base.files
            and head.files
            and (self._ends or may_differ(base.files, head.files))
        )
        self._pairs: list[_Pair] = []
        self._pins: dict[object, Pins] = {}  # which the cases of a benchmark share
        # For each side, its variants that have not yet shown that they import none of its asks.
        self._may_import: dict[str, set[Variant]] = {}
        self.notes: list[str] = []

    @property
    def asked(self) -> list[str]:
        """The names of all that was asked for or pinned differently."""
        sides = (side for pair in self._pairs for _, side in pair.sides)
        return list(dict.fromkeys(name for side in sides for name in (*side.asked, *side.pins)))

    def equip(self, matchup: Matchup) -> None:
        """Gives its variants their layers. Raises NotInstalled for what was asked for outright."""
        is_wanted = self._has_pins or self._base.asked or self._head.asked
        if not is_wanted or all(head.build_failure for head in matchup.heads):
            return
        base = None if matchup.base is None or matchup.base.build_failure else matchup.base
        equipped = None
        for head in matchup.heads:
            difference, old, new = self._differing_pins(base, head)
            if not (old or new or self._base.asked or self._head.asked):
                self._pairs += self._as_they_are(base, head, difference)
                continue
            after = self._equip(head, self._head.asked, new)
            if base and not equipped:
                equipped = self._equip(base, self._base.asked, old)
            self._pairs.append(_Pair(equipped, after, difference))

    def review(self, results: Sequence[Result], runs: Mapping[Variant, list[Run]]) -> list[Result]:
        """The results, with one more for each case whose changed pins were not measured."""
        results = list(results)
        for pair in (pair for pair in self._pairs if pair.head.variant in runs):
            case = pair.head.variant.case.name
            working = {
                label: [run for run in runs[side.variant] if run.status == "ok"]
                for label, side in pair.sides
            }
            if len(working) < 2 or not all(working.values()):
                self.notes += _lacking(pair)
                continue
            imported = {
                label: merged(run.packages for run in ok) if ok[0].packages is not None else None
                for label, ok in working.items()
            }
            findings = _findings(pair, imported)
            self.notes += _conflicts(pair, imported)
            if findings.unused:
                unused = first_few(findings.unused)
                self.notes.append(f"{case} does not import {unused}")
            results = [_with_findings(r, findings) if r.case == case else r for r in results]
            if findings.unmeasured:
                parts = (f"{first_few(what)}: {why}" for why, what in findings.unmeasured.items())
                cause = f"{'; '.join(parts)}; {_HOW_TO_MEASURE}"
                results.append(Result(case, DEPENDENCIES, "inconclusive", cause=cause))
        return results

    @property
    def shared(self) -> Sequence[Requirement]:
        """What both sides were asked to have."""
        return [each for each in self._head.asked if each in self._base.asked]

    def installed_for(self, head: Variant) -> Installed:
        """What a head has with all that was asked for."""
        return self._obtain(head, self._session.layers(head), self._head.asked).installed

    def pins(self, base: Variant, head: Variant, names: Collection[str]) -> list[dict[str, Pin]]:
        """What each side's revision asks of these packages."""
        sides = (self._base.files, base), (self._head.files, head)
        return [self._pins_of(files, variant).of(names) for files, variant in sides]

    def _pins_of(self, files: Snapshot | None, variant: Variant) -> Pins:
        assert files
        layers, tree = self._session.layers(variant), variant.checkout.environment.root
        key = id(files), tree, layers, variant.case.command
        if key not in self._pins:
            is_near = functools.partial(_is_near, self._session.project.suite_in_root, variant.case)
            markers, releases = layers.python.markers, layers.below.releases
            self._pins[key] = Pins(files, tree or files.root, is_near, markers, releases)
        return self._pins[key]

    def _differing_pins(
        self, base: Variant | None, head: Variant
    ) -> tuple[PinDifference, dict[str, Pin], dict[str, Pin]]:
        """With those that the base gets, and those that the head does."""
        has_own_venv = base is not None and base.case.venv != head.case.venv
        if (
            not self._has_pins
            or has_own_venv
            or (self._base.is_prebuilt and self._head.is_prebuilt)
        ):
            return PinDifference(), {}, {}
        before = self._pins_of(self._base.files, base or head)
        after = self._pins_of(self._head.files, head)
        difference, also = after.against(before), []
        if self._ends:
            first, last = (self._pins_of(files, head) for files in self._ends)
            also = [change.name for change in last.against(first).changes]
        layers = self._session.layers(head)
        changes = [_apart(change, layers) for change in difference.changes]
        old = before.of(also) | {change.name: change.base for change in changes}
        new = after.of(also) | {change.name: change.head for change in changes}

        def kept(pins: Mapping[str, Pin | None], wanted: Wanted) -> dict[str, Pin]:
            return {name: pin for name, pin in pins.items() if pin and not wanted.is_prebuilt}

        return difference, kept(old, self._base), kept(new, self._head)

    def _as_they_are(
        self, base: Variant | None, head: Variant, difference: PinDifference
    ) -> list[_Pair]:
        if not (base and (difference.changes or difference.elsewhere or difference.unread)):
            return []
        old, new = (
            _Equipped(variant, Layer(None, self._session.layers(variant).below, ()), (), {})
            for variant in (base, head)
        )
        return [_Pair(old, new, difference)]

    def _equip(
        self, variant: Variant, asked: Sequence[Requirement], pins: Mapping[str, Pin]
    ) -> _Equipped:
        layers = self._session.layers(variant)
        asked = [each for each in asked if holds(each.marker, layers.python.markers)]
        layer = self._obtain(variant, layers, asked) if not all(r.name for r in asked) else None
        names = layer.names if layer else tuple(each.name for each in asked)
        pins = {name: pin for name, pin in pins.items() if name not in names}
        failure = why_not_for_pins() if pins else ""
        pinned = [pin.requirement for pin in pins.values() if pin.requirement and not failure]
        # An extra that nobody installed, or a rival's environment, is not to get a new PyTorch.
        present = [each for each in pinned if each.name in layers.below.releases]
        needed = [each for each in pinned if each in present or not each.is_optional]
        pinned = present if variant.case.venv else needed
        # One that the environment lacks may be for another platform, and must not stop the rest.
        for attempt in filter(None, (pinned, present if present != pinned else [])):
            try:
                layer = self._obtain(variant, layers, [*asked, *attempt])
                break
            except NotInstalled as error:
                failure = failure or error.in_one_line
        else:
            layer = self._obtain(variant, layers, asked)
        self._lay(variant, layers, layer)
        equipped = _Equipped(variant, layer, names, pins, failure)
        if names:
            self._may_import.setdefault(variant.side, set()).add(variant)
            variant.check = functools.partial(self._check, equipped)
        return equipped

    def _obtain(self, variant: Variant, layers: Layers, wanted: Sequence[Requirement]) -> Layer:
        progress = self._session.options.progress

        def say(text: str) -> None:
            progress.say(f"{variant.side}: {text}")
            progress.show(Activity(f"preparing {variant.side}"))

        in_tree = variant.checkout.environment.root is not None
        return layers.obtain(wanted, say, self._session.project.package if in_tree else "")

    def _lay(self, variant: Variant, layers: Layers, layer: Layer) -> None:
        """A node has an environment of its own, which gets the layer as it is."""
        site = replace(variant.checkout.environment, layer=layer.folder)
        if self._session.options.on == "local":
            below = layers.below.package_folders(layers.python.sites)
            site = replace(site, venv=layers.front(site.venv), below_layer=below)
        variant.checkout = replace(variant.checkout, environment=site)

    def _check(self, side: _Equipped, run: Run) -> None:
        """At once, so that no time is spent on a comparison of the wrong things."""
        if run.status != "ok":
            return
        variant, given = side.variant, side.layer.installed.releases
        wanted = first_few([f"{name} {given[name]}" for name in side.asked])
        if run.packages is None:
            raise NotInstalled(
                f"cannot tell whether {variant.side} ran with {wanted}: {_NO_RECORD}"
            )
        used = [name for name in side.asked if name in run.packages]
        for name in used:
            if run.packages[name] != given[name]:
                raise NotInstalled(
                    f"{variant.side} imported {name} {run.packages[name]}, not {given[name]}. "
                    "If the command starts another environment, name that with --base-env and "
                    "--head-env; if it puts a copy of its own on the path, take that off"
                )
        if not used and not any(name in run.packages for name in self.asked):
            self._may_import[variant.side].discard(variant)
        if not self._may_import[variant.side]:
            raise NotInstalled(
                f"{variant.side} did not import {wanted}, so nothing of it would be measured. "
                "Check the package's name, and that no file of the project has the same"
            )


def _is_near(suite: str | None, case: Case, folder: str) -> bool:
    """Whether it is the suite's folder or one above, or holds a file that the command names."""
    home = posixpath.dirname(suite or "")
    text = case.command if isinstance(case.command, str) else " ".join(case.command)
    words = re.findall(r"[\w./-]+", text)
    paths = [home, *(posixpath.normpath(posixpath.join(home, word)) for word in words)]
    paths += [posixpath.join(home, word.replace(".", "/")) for word in words]  # python -m
    return any(Path(path).is_relative_to(folder) for path in paths)


def _apart(change: PinChange, layers: Layers) -> PinChange:
    """Where the environment suits both sides, a range gets what a fresh install would give it,
    unless that is the same for both."""
    old, new = (pin and pin.requirement for pin in (change.base, change.head))
    if not (change.base and change.head and old and new and layers.has(old) and layers.has(new)):
        return change
    if old.location or new.location or why_not_for_pins() or len({*layers.newest([old, new])}) == 1:
        return change
    return replace(
        change,
        base=replace(change.base, requirement=replace(old, wants_newest=True)),
        head=replace(change.head, requirement=replace(new, wants_newest=True)),
    )


def _findings(pair: _Pair, imported: Mapping[str, Packages | None]) -> _Findings:
    findings, difference = _Findings(), pair.difference
    for file, why in difference.unread.items():
        findings.unmeasured.setdefault(why, []).append(f"the change to {file}")
    before, after = imported["base"], imported["head"]
    if before is None or after is None:
        if difference.changes:
            findings.unmeasured[_NO_RECORD] = list(map(str, difference.changes))
        return findings
    asked = dict.fromkeys(name for _, side in pair.sides for name in side.asked)
    used = {*before, *after}
    findings.unused += (name for name in asked if name not in used)
    for change in difference.changes:
        if change.name in used:
            if reason := _why_unmeasured(change, pair, before, after):
                findings.unmeasured.setdefault(reason, []).append(str(change))
            elif change.name not in asked and before.get(change.name) == after.get(change.name):
                release = f"{change.name} {before[change.name]}"
                findings.caveats.append(f"both sides ran {release}, though their pins differ")
        elif any(side.failure and side.lacks(change.name) for _, side in pair.sides):
            # The job may import it wherever it is installed.
            findings.caveats.append(f"{change} did not install, and the job ran without it")
        else:
            findings.unused.append(str(change))
    for name in asked:
        is_one_sided = sum(name in side.asked for _, side in pair.sides) == 1
        if is_one_sided and name in before and before == after:
            findings.caveats.append(f"both sides ran {name} {before[name]}")
    if others := [change for change in difference.elsewhere if change.name in used]:
        findings.caveats.append(
            f"{first_few(list(map(str, others)))} in {others[0].file} was not measured; "
            "--base-with and --head-with can"
        )
    return findings


def _why_unmeasured(change: PinChange, pair: _Pair, before: Packages, after: Packages) -> str:
    name = change.name
    for (label, side), imported in zip(pair.sides, (before, after), strict=True):
        pin, release = side.pins.get(name), imported.get(name)
        if pin is None or release is None:
            continue
        if pin.requirement is None:
            return f"{change.file} leaves open which release the {label} would install"
        is_ours = not side.failure and release == side.layer.installed.releases.get(name)
        if not (is_ours or pin.requirement.is_met_by(release)):
            instead = f"the {label} imported {name} {release} from another place"
            return f"the {label} {side.failure}" if side.failure else instead
    is_settled = (change.base and change.head) or any(name in side.asked for _, side in pair.sides)
    if not is_settled and before.get(name) == after.get(name):
        label = "head" if change.base else "base"
        return f"the {label} does not ask for it, but imported the environment's copy"
    return ""


def _with_findings(result: Result, findings: _Findings) -> Result:
    if not result.speed:
        return result
    left_out = [change for changes in findings.unmeasured.values() for change in changes]
    warnings = [f"its results leave out {first_few(left_out)}"] if left_out else []
    return replace(
        result,
        warnings=(*result.warnings, *warnings, *findings.caveats),
        caveats=(*result.caveats, *findings.caveats),
    )


def _lacking(pair: _Pair) -> Iterator[str]:
    """What may be why a side did not run."""
    for label, side in pair.sides:
        if side.failure:
            yield f"the {label} {side.failure}"
        elif names := list(filter(side.lacks, side.pins)):
            yield (
                f"the {label} did not get {first_few(names)}, which is optional and not in the "
                f"environment; --{label}-with installs it"
            )


def _conflicts(pair: _Pair, imported: Mapping[str, Packages | None]) -> Iterator[str]:
    """An installer lets a package break the requirements of those that it was not asked about."""
    for label, side in pair.sides:
        installed = side.layer.installed
        for user in (imported[label] or ()) if side.layer.folder else ():
            for needed in installed.requirements_of(user):
                release = installed.releases.get(needed.name)
                if needed.name in side.layer.own and not needed.is_met_by(release):
                    yield f"{user} requires {needed}, and the {label} has {release}"
