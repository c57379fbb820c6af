"""Gives each side of a comparison its own packages.

A side gets what --base-with or --head-with asks for, which must install, and its revision's pins
where the two revisions pin a package differently. `import_checks.py` says what came of it.
"""

import functools
import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainpace.dependencies.installed import Installed
from trainpace.dependencies.installer import NotInstalled, why_not_for_pins
from trainpace.dependencies.layers import Layer, Layers
from trainpace.dependencies.pins import Pin, PinChange, PinDifference, Pins, may_differ
from trainpace.dependencies.requirement import Requirement, holds
from trainpace.measure.comparison import Matchup
from trainpace.measure.import_checks import Equipped, EquippedPair, check_asked, review
from trainpace.measure.session import Session
from trainpace.measure.task import Variant
from trainpace.model.case import Case
from trainpace.model.comparison import Result
from trainpace.model.options import Activity
from trainpace.model.round import BASE, HEAD
from trainpace.model.run import Run
from trainpace.repo.worktree import Snapshot


@dataclass(frozen=True)
class Wanted:
    """The packages that one side is to have."""

    asked: Sequence[Requirement] = ()
    files: Snapshot | None = None  # the revision whose pins it gets
    is_prebuilt: bool = False  # its environment is the user's own for this side, pins and all


@dataclass(frozen=True)
class _Request:
    """What one variant is to get."""

    variant: Variant
    asked: Sequence[Requirement]
    pins: Mapping[str, Pin]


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
        self._pairs: list[EquippedPair] = []
        self._pins: dict[object, Pins] = {}  # which the cases of a benchmark share
        # For each side, its variants that may yet import something that was asked for.
        self._may_import: dict[str, set[Variant]] = {}
        self.notes: list[str] = []

    @property
    def names(self) -> list[str]:
        """Of all that was asked for or pinned differently."""
        sides = (side for pair in self._pairs for side in pair.sides.values())
        return list(dict.fromkeys(name for side in sides for name in (*side.asked, *side.pins)))

    @property
    def shared(self) -> Sequence[Requirement]:
        """What both sides were asked to have."""
        return [each for each in self._head.asked if each in self._base.asked]

    def equip(self, matchup: Matchup) -> None:
        """Gives its variants their layers. Raises NotInstalled for what was asked for outright."""
        is_asked = self._base.asked or self._head.asked
        if not (self._has_pins or is_asked) or all(head.build_failure for head in matchup.heads):
            return
        base = None if matchup.base is None or matchup.base.build_failure else matchup.base
        layered: dict[Variant, Equipped] = {}
        for head in matchup.heads:
            difference, old, new = self._differing_pins(base, head)
            requests = {HEAD: _Request(head, self._head.asked, new)}
            requests |= {BASE: _Request(base, self._base.asked, old)} if base else {}
            pair = self._installed(requests, difference)
            self._pairs.append(pair)
            if is_asked or old or new:
                layered |= {side.variant: side for side in pair.sides.values()}
        for side in layered.values():
            self._lay(side)

    def review(self, results: Sequence[Result], runs: Mapping[Variant, list[Run]]) -> list[Result]:
        """The results, with one more for each case whose changed pins were not measured."""
        results = list(results)
        for pair in self._pairs:
            if pair.sides[HEAD].variant in runs:
                results, notes = review(pair, results, runs)
                self.notes += notes
        return results

    def installed_for(self, head: Variant) -> Installed:
        """What a head has with all that was asked for."""
        return self._obtain(head, self._head.asked).installed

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

    def _installed(
        self, requests: Mapping[str, _Request], difference: PinDifference
    ) -> EquippedPair:
        """If one side cannot have its pins, neither has: the other's alone would be a change that
        no revision made. First they do without the packages that the environment lacks, which may
        be for another platform."""
        failure = why_not_for_pins() if any(each.pins for each in requests.values()) else ""
        for lacking_too in () if failure else (True, False):
            sides = {}
            for label, request in requests.items():
                try:
                    sides[label] = self._equipped(request, self._pinned(request, lacking_too))
                except NotInstalled as error:
                    failure = failure or f"the {label} {error.in_one_line.rstrip('.')}"
                    break
            else:
                return EquippedPair(sides, difference, failure)
        sides = {label: self._equipped(request, []) for label, request in requests.items()}
        return EquippedPair(sides, difference, failure)

    def _pinned(self, request: _Request, lacking_too: bool) -> list[Requirement]:
        """An extra that nobody installed, or a rival's environment, is not to get a new PyTorch."""
        present = self._session.layers(request.variant).below.releases
        lacking_too &= not request.variant.case.venv
        return [
            wanted
            for wanted in filter(None, (pin.requirement for pin in request.pins.values()))
            if wanted.name in present or (lacking_too and not wanted.is_optional)
        ]

    def _equipped(self, request: _Request, pinned: Sequence[Requirement]) -> Equipped:
        variant = request.variant
        markers = self._session.layers(variant).python.markers
        asked = [each for each in request.asked if holds(each.marker, markers)]
        names = tuple(each.name for each in asked)
        if not all(names):  # a folder or a URL tells its name once it is installed
            names = self._obtain(variant, asked).names
        layer = self._obtain(variant, [*asked, *(r for r in pinned if r.name not in names)])
        pins = {name: pin for name, pin in request.pins.items() if name not in names}
        return Equipped(variant, layer, names, pins)

    def _obtain(self, variant: Variant, wanted: Sequence[Requirement]) -> Layer:
        progress = self._session.options.progress

        def say(text: str) -> None:
            progress.say(f"{variant.side}: {text}")
            progress.show(Activity(f"preparing {variant.side}"))

        in_tree = variant.checkout.environment.root is not None
        own = self._session.project.package if in_tree else ""
        return self._session.layers(variant).obtain(wanted, say, own)

    def _lay(self, side: Equipped) -> None:
        """A node has an environment of its own, which gets the layer as it is."""
        variant, layers = side.variant, self._session.layers(side.variant)
        site = replace(variant.checkout.environment, layer=side.layer.folder)
        if self._session.options.on == "local":
            below = layers.below.package_folders(layers.python.sites)
            site = replace(site, venv=layers.front(site.venv), below_layer=below)
        variant.checkout = replace(variant.checkout, environment=site)
        if side.asked:
            self._may_import.setdefault(variant.side, set()).add(variant)
            variant.check = functools.partial(self._check, side)

    def _check(self, side: Equipped, run: Run) -> None:
        """At once, so that no time is spent on a comparison of the wrong things."""
        if run.status != "ok":
            return
        check_asked(side, run)
        may_import = self._may_import[side.variant.side]
        if not any(name in (run.packages or {}) for name in self.names):
            may_import.discard(side.variant)
        if not may_import:
            raise NotInstalled(
                f"{side.variant.side} did not import {side.asked_text}, so nothing of it would be "
                "measured. Check the package's name, and that no file of the project has the same"
            )


def _is_near(suite: str | None, case: Case, folder: str) -> bool:
    """Whether it is the suite's folder or one above, or holds a file that the command names."""
    home = posixpath.dirname(suite or "")
    words = case.path_words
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
