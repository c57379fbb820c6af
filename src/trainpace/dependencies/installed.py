"""What an environment has installed, and what its packages require of each other."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from trainpace.dependencies.requirement import InvalidRequirement, Markers, Requirement, holds
from trainpace.repo.distributions import distributions_in, release_of


class Installed:
    """The distributions in some folders. Of two with one name, the earlier folder's counts."""

    def __init__(self, folders: Iterable[str], markers: Markers) -> None:
        self.folders, self._markers = list(folders), markers

    @functools.cached_property
    def distributions(self) -> dict[str, Distribution]:
        by_name: dict[str, Distribution] = {}
        for name, package in distributions_in(self.folders):
            by_name.setdefault(name, package)
        return by_name

    @functools.cached_property
    def releases(self) -> dict[str, str]:
        return {name: release_of(package) for name, package in self.distributions.items()}

    def package_folders(self, sites: Iterable[str]) -> tuple[str, ...]:
        """The real paths of those that hold a distribution, and of `sites`, which may be empty."""
        holding = (str(package.locate_file("")) for package in self.distributions.values())
        return tuple(dict.fromkeys(map(os.path.realpath, (*holding, *sites))))

    def under(self, site: Path) -> "Installed":
        """With a layer's packages in front."""
        return Installed([str(site), *self.folders], self._markers)

    def suits_python(self, name: str) -> bool:
        """By its Requires-Python, of which uv heeds only the lower end."""
        wanted = self.distributions[name].metadata.get_all("Requires-Python") or ()
        try:
            return SpecifierSet(",".join(wanted)).contains(
                self._markers["python_full_version"], True
            )
        except (InvalidSpecifier, InvalidVersion):
            return True

    def requirements_of(self, name: str) -> Iterator[Requirement]:
        """The ranges that a package asks for on this Python, without its extras."""
        package = self.distributions.get(name)
        for text in (package.requires if package else None) or ():
            with contextlib.suppress(InvalidRequirement):
                requirement = Requirement.parse(text, Path())
                if not requirement.location and holds(requirement.marker, self._markers):
                    yield requirement
