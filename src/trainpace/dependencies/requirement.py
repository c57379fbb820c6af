"""One requirement, as pip takes it: a name with versions, a wheel, a folder or a URL."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlparse

from packaging import requirements
from packaging.markers import InvalidMarker, Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from trainpace.model.errors import TrainpaceError
from trainpace.model.packages import normalised_name, version_of
from trainpace.model.secrets import redact, remember

Markers = Mapping[str, str]  # a Python's values of the environment markers

_LONGEST = 2000  # characters
_URL = re.compile(r"(?:[a-z]+\+)?[a-z]+://|file:")
_ARCHIVE = re.compile(r"\.(?:whl|zip|tar|tgz|tar\.\w+)$")
_EXTRAS = re.compile(r"(.+?)(\[[\w ,.-]*\])?", re.DOTALL)
_EGG = re.compile(r"[#&]egg=([\w.-]+)")
_ARCHIVE_NAME = re.compile(r"([\w.-]+?)-\d[^/]*\.(?:whl|zip|tar\.gz)$")


class InvalidRequirement(TrainpaceError):
    """The text is nothing that pip could install."""


@dataclass(frozen=True)
class Requirement:
    """A package, and which releases of it will do or where its code is."""

    name: str  # normalised; empty for a folder or a URL that does not say
    versions: SpecifierSet = field(default_factory=SpecifierSet)
    location: str = ""  # an absolute path, or a URL
    extras: str = ""  # with their brackets
    marker: str = ""
    index: tuple[str, ...] = ()  # the installer's options, where its file says where to look
    wants_newest: bool = False  # even where the environment has a release that would do
    is_optional: bool = False  # only an extra, or a list for development, has it

    @staticmethod
    def parse(text: str, folder: Path) -> "Requirement":
        """A path is relative to `folder`."""
        remember(text)
        text = text.strip()
        if not text or text.startswith("-") or not text.isprintable() or len(text) > _LONGEST:
            raise InvalidRequirement(
                f"{redact(text)[:200]!r} is not one requirement; give a name with a version, a "
                "wheel, a folder or a git URL. The installer's options belong in its own settings"
            )
        is_path = not re.match(r"[\w.-]+ *(?:\[.*\])? *[@;<>=!~]", text) and (
            "/" in text or text.startswith((".", "~")) or _ARCHIVE.search(text)
        )
        if is_path or _URL.match(text):
            return _unnamed(text, folder)
        try:
            named = requirements.Requirement(text)
        except requirements.InvalidRequirement as error:
            problem = str(error).partition("\n")[0]
            raise InvalidRequirement(
                f"'{redact(text)}' is not a requirement such as 'name==1.2': {problem}"
            ) from None
        return Requirement(
            normalised_name(named.name),
            named.specifier,
            _location(named.url, folder) if named.url else "",
            f"[{','.join(sorted(named.extras))}]" if named.extras else "",
            str(named.marker or ""),
        )

    @staticmethod
    def exactly(name: str, version: str) -> "Requirement":
        return Requirement(normalised_name(name), SpecifierSet(f"=={version}"))

    def __str__(self) -> str:
        return redact(self.argument)

    @property
    def argument(self) -> str:
        """For the installer. It never starts with a dash."""
        if not self.location:
            return f"{self.name}{self.extras}{self.versions}"
        if self.path or not self.name:
            return self.location
        return f"{self.name} @ {self.location}"

    @property
    def path(self) -> Path | None:
        return Path(self.location) if self.location.startswith("/") else None

    @property
    def is_exact(self) -> bool:
        """Whether it leaves the installer no choice of release."""
        pins = (
            each.operator in ("==", "===") and "*" not in each.version for each in self.versions
        )
        return bool(self.location) or any(pins)

    def is_met_by(self, release: str | None) -> bool:
        """Of a location, only a commit can be known without installing it."""
        if release is None:
            return False
        if self.location:
            commit = re.search(r"\(commit (\w+)\)", release)
            return bool(commit and f"@{commit[1]}" in self.location)
        try:
            return self.versions.contains(Version(version_of(release)), prereleases=True)
        except InvalidVersion:
            return not self.versions


def holds(marker: str, markers: Markers, extra: str = "") -> bool:
    """One that cannot be evaluated is taken to hold, so that no package is passed over."""
    try:
        return not marker or Marker(marker).evaluate({**markers, "extra": extra})
    except (InvalidMarker, UndefinedComparison, UndefinedEnvironmentName):
        return True


def _unnamed(text: str, folder: Path) -> Requirement:
    text, *marker = re.split(r" +; *|; +", text, maxsplit=1)
    parts = _EXTRAS.fullmatch(text)
    assert parts
    location = _location(parts[1], folder)
    name = _EGG.search(location) or _ARCHIVE_NAME.match(location.partition("#")[0].split("/")[-1])
    return Requirement(
        normalised_name(name[1]) if name else "",
        location=location,
        extras=parts[2] or "",
        marker="".join(marker),
    )


def _location(text: str, folder: Path) -> str:
    if text.startswith("file:"):
        text = unquote(urlparse(text).path)
    return text if _URL.match(text) else str((folder / Path(text).expanduser()).resolve())
