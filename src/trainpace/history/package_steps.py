"""What `bisect` steps through at one checkout: a package's releases, or an upgrade taken apart."""

import graphlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version
from scipy.sparse.csgraph import connected_components

from trainpace.dependencies.installed import Installed
from trainpace.dependencies.installer import NotInstalled
from trainpace.dependencies.pins import Pin
from trainpace.dependencies.requirement import Requirement
from trainpace.measure.compare import compare_cases
from trainpace.measure.comparison import Matchup
from trainpace.measure.session import Session
from trainpace.measure.task import Checkout, Variant
from trainpace.measure.upgrades import Upgrade, Wanted
from trainpace.model.case import Case
from trainpace.model.comparison import Report
from trainpace.model.errors import TrainpaceError, first_few
from trainpace.model.machine import Machine
from trainpace.model.options import Options
from trainpace.model.packages import PackageChange, normalised_name, version_of

_OLD_PINS = "the old pins"
_ORDER = "the order is: trainpace bisect --package NAME GOOD BAD"


@dataclass
class PackageSteps:
    """One checkout, and the requirements that it has at each step."""

    session: Session
    checkout: Checkout
    requirements: Mapping[str, Sequence[Requirement]]  # by the step's name, oldest first
    package: str = ""  # where the steps are its releases
    moves: Mapping[str, Sequence[PackageChange]] = field(default_factory=dict)  # of each step
    machine: Machine | None = None  # where the last comparison ran

    @property
    def names(self) -> list[str]:
        return list(self.requirements)

    def measure(
        self,
        base: str,
        head: str,
        cases: Sequence[Case],
        options: Options,
        baselines: Mapping[str, str] | None = None,
    ) -> Report:
        session, side = self.session, self.checkout.side
        old, new = (
            replace(self.checkout, side=replace(side, name=f"{self.package} {name}".strip()))
            for name in (base, head)
        )
        matchups = [
            Matchup(session.variant(c, old), [session.variant(c, new)], (), True) for c in cases
        ]
        upgrade = Upgrade(session, Wanted(self.requirements[base]), Wanted(self.requirements[head]))
        if self.package and head != self.names[-1]:
            installed = upgrade.installed_for(matchups[0].heads[0])
            if not installed.suits_python(self.package):
                raise NotInstalled(f"{new.side.name} requires a different Python")
        report = compare_cases(session, matchups, [old.side, new.side], options, upgrade, baselines)
        self.machine = report.machine
        return report

    def measure_unexplained(
        self, base: str, head: str, cases: Sequence[Case], options: Options
    ) -> Report:
        """For where the causes are known already."""
        return self.measure(base, head, cases, replace(options, explain=False))


# A package's releases.


@dataclass(frozen=True)
class Releases:
    """The range that is to be searched."""

    package: str
    good: Version
    bad: Version
    extras: str = ""

    @staticmethod
    def parse(package: str, good: str, bad: str) -> "Releases":
        named = re.fullmatch(
            r"([a-zA-Z\d](?:[\w.-]*[a-zA-Z\d])?)(\[[\w,.-]+\])?", package, re.ASCII
        )
        if not named:
            raise TrainpaceError(f"--package takes a name alone, not '{package}'; {_ORDER}")
        first, last = map(_version, (good, bad))
        if first == last:
            raise TrainpaceError(f"{good} and {bad} are the same release")
        if last < first:
            raise TrainpaceError(f"{bad} is older than {good}; {_ORDER}")
        return Releases(normalised_name(named[1]), first, last, named[2] or "")


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise TrainpaceError(
            f"with --package, an end is a version such as 1.2, not '{text}'"
        ) from None


def releases_of(
    releases: Releases,
    session: Session,
    checkout: Checkout,
    case: Case,
    asked: Sequence[Requirement],
) -> PackageSteps:
    """Its ends, and the releases that the installer lists between them. Each also gets `asked`."""
    name, good, bad = releases.package, releases.good, releases.bad
    installer = session.layers(Variant(case, checkout)).installer
    within = Requirement(name, SpecifierSet(f">={good.public},<={bad.public}"))
    try:
        listed = list(installer.releases(within, good.is_prerelease or bad.is_prerelease))
    except NotInstalled as error:
        raise NotInstalled(f"cannot list the releases of {name}:\n{error}") from None
    # Builds of one release, such as +cpu and +cu128, are no steps of a search.
    spelt = {version: str(version) for version in listed if version.local == good.local}
    public = {Version(v.public): v.public for v in listed if not (good.local or bad.local)}
    spelt = public | spelt
    between = [spelt[version] for version in sorted(spelt) if good < version < bad]
    versions = [spelt.get(good, str(good)), *between, spelt.get(bad, str(bad))]
    requirements = {
        version: [replace(Requirement.exactly(name, version), extras=releases.extras), *asked]
        for version in versions
    }
    session.options.progress.say(f"{name} has {len(versions)} releases from {good} to {bad}")
    return PackageSteps(session, checkout, requirements, name)


# An upgrade of many packages.


def split_upgrade(
    changes: Sequence[PackageChange],
    session: Session,
    upgrade: Upgrade,
    base: Variant,
    head: Variant,
    has_new_code: bool,
) -> PackageSteps:
    """Steps at the head's code from the base's releases to its own, each as small as will install.

    Raises NotInstalled if either end does not install.
    """
    old_pins, new_pins = upgrade.pins(base, head, [change.name for change in changes])
    moved = {change.name: change for change in changes if change.is_on_both_sides}
    old = {name: _as_imported(name, change.base, old_pins) for name, change in moved.items()}
    new = {name: _as_imported(name, change.head, new_pins) for name, change in moved.items()}
    added = [change for change in changes if has_new_code and not change.base]
    always = [
        *upgrade.shared,
        *(_as_imported(c.name, c.head, new_pins) for c in added if c.name in new_pins),
    ]
    groups = [list(moved)]
    if len(moved) > 1:
        layers, say = session.layers(head), session.options.progress.say
        before, after = (
            layers.obtain([*always, *side.values()], say, session.project.package).installed
            for side in (old, new)
        )
        groups = list(installable_groups(list(moved), before, after))
    requirements, moves = {_OLD_PINS: [*always, *old.values()]}, {}
    for group in groups:
        old |= {name: new[name] for name in group}
        step = "+ " + first_few([f"{name} {moved[name].head}" for name in group], 3)
        requirements[step], moves[step] = [*always, *old.values()], [moved[name] for name in group]
    return PackageSteps(session, head.checkout, requirements, moves=moves)


def _as_imported(name: str, release: str | None, pins: Mapping[str, Pin]) -> Requirement:
    """Its pin says where it is found, but may be a range."""
    exact = Requirement.exactly(name, version_of(release or ""))
    pinned = pins[name].requirement if name in pins else None
    if pinned is None:
        return exact
    return pinned if pinned.is_exact else replace(pinned, versions=exact.versions)


def installable_groups(
    names: Sequence[str], before: Installed, after: Installed
) -> Iterator[list[str]]:
    """The smallest sets that can move alone, in an order in which each can follow the last.

    They are the strongly connected components of "cannot move until this one has".
    """
    place = {name: at for at, name in enumerate(names)}
    waits_for = np.zeros((len(names), len(names)), bool)
    for name in names:
        for needed in after.requirements_of(name):
            if needed.name in place and not needed.is_met_by(before.releases[needed.name]):
                waits_for[place[name], place[needed.name]] = True
        for needed in before.requirements_of(name):
            if needed.name in place and not needed.is_met_by(after.releases[needed.name]):
                waits_for[place[needed.name], place[name]] = True
    group_of = connected_components(waits_for, connection="strong")[1].tolist()
    earlier: dict[int, set[int]] = {group: set() for group in group_of}
    for waiting, awaited in np.argwhere(waits_for):
        earlier[group_of[waiting]] |= {group_of[awaited]} - {group_of[waiting]}
    for group in graphlib.TopologicalSorter(earlier).static_order():
        yield [name for name in names if group_of[place[name]] == group]
