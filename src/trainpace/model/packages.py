"""The packages that a job imports, and how they differ between two runs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainpace.model.errors import first_few

# Each distribution's release, by its normalised name. A release is a version, followed by a commit
# or a build in brackets where the version alone does not say which code it is.
Packages = Mapping[str, str]

DEPENDENCIES = "dependencies"  # the metric of a result that is about pins which were not measured


class ImportedModule(NamedTuple):
    """A top-level module that a job loaded, and the distribution that it came from."""

    module: str
    package: str
    release: str


@dataclass(frozen=True)
class PackageChange:
    """One package on two sides. A side that does not have it has None."""

    name: str
    base: str | None
    head: str | None

    def __str__(self) -> str:
        return f"{self.name} {self.base or 'none'} → {self.head or 'none'}"

    @property
    def is_on_both_sides(self) -> bool:
        return bool(self.base and self.head)

    @property
    def is_upgrade(self) -> bool:
        """Whether it goes from a release to a later one, so that `bisect` can search them."""
        from packaging.version import InvalidVersion, Version  # a node has no packaging

        try:
            return Version(self.base or "") < Version(self.head or "")
        except InvalidVersion:
            return False


def normalised_name(package: str) -> str:
    """By "Names and normalization" in the PyPA's specifications."""
    return re.sub(r"[-_.]+", "-", package).lower()


def version_of(release: str) -> str:
    return release.partition(" ")[0]


def package_changes(base: Packages, head: Packages) -> list[PackageChange]:
    """By name, with those that only one side has last."""
    changes = (PackageChange(name, base.get(name), head.get(name)) for name in {*base, *head})
    return sorted(
        (change for change in changes if change.base != change.head),
        key=lambda change: (not change.is_on_both_sides, change.name),
    )


def merged(records: Iterable[Packages | None]) -> dict[str, str]:
    """Of several runs of one side."""
    return dict(sorted({item for packages in records for item in (packages or {}).items()}))


def packages_alone(changes: Sequence[PackageChange]) -> str:
    """Of a step in a history."""
    listed = first_few(list(map(str, changes)), 10)
    return f"it came with a change of packages and no change of code: {listed}"


def unlisted(differences: Iterable[str], changes: Iterable[PackageChange]) -> list[str]:
    """Of differences in words, such as "driver 535 to 550", those that are none of the changes."""
    names = {change.name for change in changes}
    return [text for text in differences if text.partition(" ")[0] not in names]
