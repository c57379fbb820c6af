"""The pins of a revision, from its requirements, project and lock files, and how two differ."""

import contextlib
import functools
import os
import posixpath
import re
import shlex
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from trainpace.dependencies.requirement import InvalidRequirement, Markers, Requirement, holds
from trainpace.logs.decoding import encoding_of
from trainpace.model.packages import PackageChange, Packages, normalised_name
from trainpace.model.secrets import redact
from trainpace.repo.pin_files import LOCK_FILES, PROJECT_FILE, is_pin_file, is_read
from trainpace.repo.worktree import Snapshot

Table = Mapping[str, Any]

_OPTION = re.compile(r"(-[a-z]|--[a-z-]+)[ =]*(.*)")
# Those of a requirements file that say where to look, as both pip and uv spell them.
_INDEX_OPTIONS = {
    "-i": "--index-url",
    "-f": "--find-links",
    **{name: name for name in ("--index-url", "--extra-index-url", "--find-links")},
    **{name: name for name in ("--no-index", "--trusted-host")},
}
_FOR_DEVELOPMENT = re.compile(
    r"(?<![a-z])(?:dev\w*|docs?|test\w*|lint\w*|ci|optional|extras?|constraints)(?![a-z])", re.I
)
_INCLUDES = ("-r", "--requirement", "-c", "--constraint")


class _Unreadable(Exception):
    """A file does not say its pins in a way that is understood."""


@dataclass(frozen=True)
class Pin:
    """What one file asks of one package."""

    label: str  # such as "1.2" or ">=1.2"; equal where the pins are
    requirement: Requirement | None  # None where the file leaves open what to install


@dataclass(frozen=True)
class PinChange:
    """One package that two revisions pin differently. A side that lacks it has None."""

    name: str
    file: str
    base: Pin | None
    head: Pin | None

    def __str__(self) -> str:
        return redact(str(PackageChange(self.name, _label_of(self.base), _label_of(self.head))))


@dataclass(frozen=True)
class PinDifference:
    """All that two revisions' pins differ in."""

    changes: Sequence[PinChange] = ()  # in the files that the job's environment is made from
    elsewhere: Sequence[PinChange] = ()  # in those of other folders, such as docs/
    unread: Mapping[str, str] = field(default_factory=dict)  # why, for a file that differs


class Pins:
    """One revision's pins for one Python."""

    def __init__(
        self,
        files: Snapshot,
        tree: Path,
        is_near: Callable[[str], bool],
        markers: Markers,
        installed: Packages,
    ) -> None:
        """`tree` holds the revision, for a pin that is a file of it. `is_near` says whether the
        job's environment is made from the files of a folder."""
        self.files, self._tree, self._markers, self._installed = files, tree, markers, installed
        self._is_near = is_near
        self._read: dict[str, dict[str, Pin]] = {}

    def of(self, names: Collection[str]) -> dict[str, Pin]:
        """What the revision asks of these packages."""
        return (
            {name: pin for name, pin in self._strongest.items() if name in names} if names else {}
        )

    def against(self, base: "Pins") -> PinDifference:
        old, new = base.files.files, self.files.files
        paths = sorted(filter(is_pin_file, {*old, *new}), key=_precedence)
        near = [path for path in paths if self._is_near(_home(path))]
        edited = [path for path in paths if old.get(path) != new.get(path)]
        changes, problems = self._changes(base, near)
        # A range or a gap in one file gives way to an exact pin in another, as in a lock.
        changes = [
            replace(
                change,
                base=_stronger(change.base, base._strongest.get(change.name)),
                head=_stronger(change.head, self._strongest.get(change.name)),
            )
            for change in changes
        ]
        changes = [each for each in changes if _label_of(each.base) != _label_of(each.head)]
        known = {change.name for change in changes}
        elsewhere = self._changes(base, [path for path in edited if path not in near])[0]
        return PinDifference(
            changes,
            [change for change in elsewhere if change.name not in known],
            {path: problems[path] for path in edited if path in problems},
        )

    def _changes(
        self, base: "Pins", paths: Sequence[str]
    ) -> tuple[list[PinChange], dict[str, str]]:
        """Each package's from the first file in which it differs, and why any was not read."""
        changes: dict[str, PinChange] = {}
        problems = {}
        for path in paths:
            try:
                old, new = base._of_file(path), self._of_file(path)
            except _Unreadable as error:
                problems[path] = str(error)
                continue
            for name in {*old, *new} - changes.keys():
                if _label_of(old.get(name)) != _label_of(new.get(name)):
                    changes[name] = PinChange(name, path, old.get(name), new.get(name))
        return [changes[name] for name in sorted(changes)], problems

    @functools.cached_property
    def _strongest(self) -> dict[str, Pin]:
        chosen: dict[str, Pin] = {}
        for path in sorted(filter(is_pin_file, self.files.files), key=_precedence):
            with contextlib.suppress(_Unreadable):
                pins = self._of_file(path) if self._is_near(_home(path)) else {}
                chosen |= {name: _stronger(chosen.get(name), p) or p for name, p in pins.items()}
        return chosen

    def _of_file(self, path: str) -> dict[str, Pin]:
        """By the package's name. A file that the revision lacks has none."""
        if path not in self._read:
            try:
                self._read[path] = self._combined(self._requirements(path))
            except (
                ValueError,
                LookupError,
                TypeError,
                AttributeError,
                InvalidRequirement,
            ) as error:
                raise _Unreadable(f"it cannot be read: {error}") from None
        return self._read[path]

    def _requirements(self, path: str) -> Iterable[tuple[Requirement, str]]:
        """Each with a label, if it cannot be installed."""
        name, folder = posixpath.basename(path), posixpath.dirname(path)
        if path not in self.files.files:
            return ()
        if not is_read(path):
            raise _Unreadable("trainpace does not install from such a file")
        if name == PROJECT_FILE:
            return self._of_project(self._toml(path), folder)
        if name in LOCK_FILES:
            return self._of_lock(self._toml(path).get("package", []), folder)
        index: list[str] = []
        lines = list(self._lines(path, index, ()))
        options, is_optional = tuple(dict.fromkeys(index)), bool(_FOR_DEVELOPMENT.search(name))
        return [(replace(line, index=options, is_optional=is_optional), "") for line in lines]

    def _combined(self, requirements: Iterable[tuple[Requirement, str]]) -> dict[str, Pin]:
        by_name: dict[str, list[Pin]] = {}
        for requirement, label in requirements:
            if holds(requirement.marker, self._markers) and not self._is_own_code(requirement):
                pin = Pin(label, None) if label else Pin(self._label(requirement), requirement)
                by_name.setdefault(requirement.name or pin.label, []).append(pin)
        return {name: self._one_of(name, pins) for name, pins in by_name.items()}

    def _one_of(self, name: str, pins: list[Pin]) -> Pin:
        """Ranges narrow each other. Of several builds, as for CPU and GPU, the installed kind."""
        pins.sort(key=lambda pin: bool(pin.requirement and pin.requirement.is_optional))
        pins = list({pin.label: pin for pin in reversed(pins)}.values())[::-1]
        if len(pins) == 1:
            return pins[0]
        requirements = [pin.requirement for pin in pins if pin.requirement]
        exact = [requirement for requirement in requirements if requirement.is_exact]
        if len(exact) > 1:
            kind = self._installed.get(name, "").partition("+")[2]
            exact = [
                each for each in exact if str(each.versions).partition("+")[2] == kind
            ] or exact
        if len(exact) > 1 or len(requirements) < len(pins):
            return Pin(" or ".join(sorted(pin.label for pin in pins)), None)
        versions = functools.reduce(SpecifierSet.__and__, (each.versions for each in requirements))
        chosen = exact[0] if exact else replace(requirements[0], versions=versions)
        return Pin(self._label(chosen), chosen)

    def _label(self, requirement: Requirement) -> str:
        if path := requirement.path:
            inside = os.path.relpath(path, self._tree.resolve())
            content = self.files.files.get(inside, "").partition(" ")[2]
            return f"{path.name} ({content[:6]})" if content else path.name
        versions = str(requirement.versions).removeprefix("==" if requirement.is_exact else "")
        extras = f" {requirement.extras}" if requirement.extras else ""
        return (requirement.location or versions or "any") + extras

    def _is_own_code(self, requirement: Requirement) -> bool:
        """A folder is part of the revision, or else the same for both sides."""
        path = requirement.path
        return path is not None and not re.search(r"\.(?:whl|zip|gz)$", path.name)

    def _text(self, path: str) -> str:
        data = self.files.read(path)
        return "\n".join(data.decode(encoding_of(data)).splitlines())

    def _toml(self, path: str) -> Table:
        return _parsed_toml(self._text(path)) if path in self.files.files else {}

    def _place(self, folder: str, text: str) -> str:
        """A URL as it is, or a path in the revision; or in the checkout, where git ignores it."""
        if "://" in text:
            return text
        inside = self._tree / folder / text
        return os.path.normpath(inside if inside.exists() else self.files.root / folder / text)

    # Requirements files, by "Requirements File Format" in pip's documentation.

    def _lines(self, path: str, index: list[str], outer: Sequence[str]) -> Iterator[Requirement]:
        """The options that say where to look are added to `index`."""
        folder = posixpath.dirname(path)
        for line in re.sub(r"(?m)^([^#\n]*)\\\n", r"\1 ", self._text(path)).splitlines():
            line = re.sub(r"(?:^|\s)#.*", "", line).replace("\t", " ").strip()
            line = re.sub(r"\$\{([A-Z\d_]+)\}", lambda name: os.environ.get(name[1], name[0]), line)
            option = _OPTION.fullmatch(line)
            name, value = (option[1], " ".join(shlex.split(option[2]))) if option else ("", line)
            if name in _INCLUDES:
                included = posixpath.normpath(posixpath.join(folder, value))
                if included in self.files.files and included not in (*outer, path):
                    yield from self._lines(included, index, (*outer, path))
            elif flag := _INDEX_OPTIONS.get(name):
                value = self._place(folder, value) if flag == "--find-links" else value
                index.append(f"{flag}={value}" if value else flag)
            elif value and name in ("", "-e", "--editable"):
                yield Requirement.parse(re.split(r" +--", value)[0], self._tree / folder)

    # pyproject.toml.

    def _of_project(self, table: Table, folder: str) -> Iterator[tuple[Requirement, str]]:
        project, tool = table.get("project", {}), table.get("tool", {})
        main = project.get("dependencies", [])
        lists = [main, tool.get("uv", {}).get("dev-dependencies", [])]
        lists += project.get("optional-dependencies", {}).values()
        lists += table.get("dependency-groups", {}).values()
        sources = {normalised_name(k): v for k, v in tool.get("uv", {}).get("sources", {}).items()}
        for text in (text for texts in lists for text in texts if isinstance(text, str)):
            requirement = Requirement.parse(text, self._tree / folder)
            requirement = replace(requirement, is_optional=text not in main)
            if requirement.name != normalised_name(project.get("name", "")):
                yield self._from_source(requirement, sources.get(requirement.name), table, folder)
        poetry = tool.get("poetry", {})
        groups = [poetry, *poetry.get("group", {}).values()]
        tables = [poetry.get("dev-dependencies", {}), *(g.get("dependencies", {}) for g in groups)]
        for name, value in (item for each in tables for item in each.items()):
            for entry in value if isinstance(value, list) else [value] * (name != "python"):
                entry = {"version": entry} if isinstance(entry, str) else entry
                requirement = Requirement(
                    normalised_name(name),
                    marker=entry.get("markers", ""),
                    is_optional=entry.get("optional") or name not in poetry.get("dependencies", {}),
                )
                try:
                    versions = _poetry_range(entry.get("version", "*"))
                except InvalidSpecifier:
                    yield requirement, entry["version"]
                else:
                    requirement = replace(requirement, versions=versions)
                    yield self._from_source(requirement, entry, table, folder)

    def _from_source(
        self, requirement: Requirement, source: Any, project: Table, folder: str
    ) -> tuple[Requirement, str]:
        """`source` is an entry of uv's `sources`, or one of Poetry's dependencies."""
        if isinstance(source, list):
            source = next((s for s in source if holds(s.get("marker", ""), self._markers)), None)
        source = source or {}
        location = source.get("url", "")
        if "git" in source:
            reference = source.get("rev") or source.get("tag") or source.get("branch")
            location = _git_url(source["git"], reference, source.get("subdirectory"))
        elif "path" in source or source.get("workspace"):
            location = self._place(folder, source.get("path", "."))
        url = _declared_indexes(project).get(source.get("index") or source.get("source"))
        index = (f"--index-url={url}",) if url else ()
        return replace(requirement, location=location or requirement.location, index=index), ""

    # uv.lock, poetry.lock and pdm.lock.

    def _of_lock(self, packages: list[Table], folder: str) -> Iterator[tuple[Requirement, str]]:
        project = self._toml(posixpath.join(folder, PROJECT_FILE))
        declared = {url.rstrip("/") for url in _declared_indexes(project).values()}
        main = {each["name"] for each in _for_this_python(packages, self._markers, False)}
        for package in _for_this_python(packages, self._markers, True):
            name, source = normalised_name(package["name"]), package.get("source", {})
            kind, url = source.get("type"), source.get("url", "")
            if kind == "directory" or source.keys() & {"editable", "virtual", "directory"}:
                continue
            if "git" in source:  # as URL?subdirectory=…#commit
                inner = re.search(r"[?&]subdirectory=([^&#]+)", source["git"])
                base, commit = re.split(r"[?#]", source["git"])[0], source["git"].partition("#")[2]
                location = _git_url(base, commit, inner and inner[1])
            elif kind == "git" or "git" in package:
                commit = source.get("resolved_reference") or package.get("revision")
                location = _git_url(url or package["git"], commit, source.get("subdirectory"))
            elif kind != "legacy" and (url or "path" in source):
                location = self._place(folder, url or source["path"])
            else:
                location = ""
            is_optional = package["name"] not in main
            if location:
                yield Requirement(name, location=location, is_optional=is_optional), ""
                continue
            registry, index = source.get("registry", url), ""
            if registry and "://" not in registry:
                index = f"--find-links={self._place(folder, registry)}"
            elif kind == "legacy" or registry.rstrip("/") in declared:
                index = f"--index-url={registry}"  # any other came from the user's own settings
            exact = Requirement.exactly(name, package["version"])
            yield replace(exact, index=(index,) if index else (), is_optional=is_optional), ""


@functools.lru_cache(16)
def _parsed_toml(text: str) -> Table:
    return tomllib.loads(text)


def _declared_indexes(project: Table) -> dict[str | None, str]:
    """The URL of each, by its name."""
    tool = project.get("tool", {})
    indexes = [*tool.get("uv", {}).get("index", []), *tool.get("poetry", {}).get("source", [])]
    return {index.get("name", index["url"]): index["url"] for index in indexes if "url" in index}


def _git_url(url: str, reference: str | None, subdirectory: str | None) -> str:
    url = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", url)
    at, inside = f"@{reference}" if reference else "", f"#subdirectory={subdirectory}"
    return f"git+{url.removeprefix('git+')}{at}{inside if subdirectory else ''}"


def _poetry_range(text: str) -> SpecifierSet:
    """By "Dependency specification" in Poetry's documentation."""
    clauses = []
    for operator, version in re.findall(r"(\|\||[\^~<>=!]*) *([\w.*+!]*)", text):
        numbers = [int(part) for part in re.findall(r"(?:^|\.)(\d+)", version)[:3]]
        if operator in ("^", "~") and numbers:
            first = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
            at = first if operator == "^" else min(1, len(numbers) - 1)
            clauses += [f">={version}", "<" + ".".join(map(str, [*numbers[:at], numbers[at] + 1]))]
        elif (operator or version) and version != "*":
            clauses.append(f"{'==' if operator in ('', '=') else operator}{version}")
    return SpecifierSet(",".join(clauses))


def _for_this_python(packages: list[Table], markers: Markers, with_optional: bool) -> list[Table]:
    """A lock serves every platform. Poetry marks a package, and uv the dependencies on it."""

    def applies(package: Table) -> bool:
        is_main = not package.get("optional") and {"main", "default"} & {
            *package.get("groups", [package.get("category", "main")])
        }
        if not (is_main or with_optional):
            return False
        marked = package.get("markers") or package.get("marker") or ""
        texts = package.get("resolution-markers") or (
            marked.values() if isinstance(marked, dict) else [marked]
        )
        return any(_holds_with_any_extra(text, markers) for text in texts)

    def edges(package: Table, with_optional: bool) -> list[Table]:
        groups = [package.get(key, {}) for key in ("optional-dependencies", "dev-dependencies")]
        # Those of another package are in the lock only where its extra was asked for.
        groups = groups if with_optional or package["name"] not in members else []
        lists = [package.get("dependencies"), *(each for g in groups for each in g.values())]
        listed = (edge for each in lists if isinstance(each, list) for edge in each)
        return [edge for edge in listed if isinstance(edge, dict)]

    members = {p["name"] for p in packages if p.get("source", {}).keys() & {"editable", "virtual"}}
    needed_somewhere = {edge["name"] for package in packages for edge in edges(package, True)}
    by_name: dict[str, list[Table]] = {}
    for package in filter(applies, packages):
        by_name.setdefault(package["name"], []).append(package)
    waiting = [name for name in by_name if name in members or name not in needed_somewhere]
    reached: list[Table] = []
    while waiting:
        for package in by_name.pop(waiting.pop(), ()):
            reached.append(package)
            live = (
                e
                for e in edges(package, with_optional)
                if _holds_with_any_extra(e.get("marker", ""), markers)
            )
            waiting += (edge["name"] for edge in live)
    return reached


def _holds_with_any_extra(marker: str, markers: Markers) -> bool:
    extras = re.findall(r"""extra\s*==\s*['"]([^'"]+)""", marker)
    return any(holds(marker, markers, extra) for extra in ("", *extras))


def may_differ(base: Snapshot, head: Snapshot) -> bool:
    """Without reading a file. A requirements file may include one of any name."""
    changed = base.paths_unlike(head)
    if any(map(is_pin_file, changed)):
        return True
    has_includable = any(path.endswith((".txt", ".in", ".whl", ".tar.gz")) for path in changed)
    return has_includable and any(map(is_pin_file, head.files))


def _stronger(pin: Pin | None, other: Pin | None) -> Pin | None:
    def is_range(pin: Pin) -> bool:
        return pin.requirement is not None and not pin.requirement.is_exact

    return other if pin is None or (other and is_range(pin) and not is_range(other)) else pin


def _label_of(pin: Pin | None) -> str | None:
    return pin.label if pin else None


def _home(path: str) -> str:
    """The folder that a file is for: requirements/train.txt is for the one above."""
    return re.sub(r"(?:^|/)requirements$", "", posixpath.dirname(path))


def _precedence(path: str) -> tuple[bool, bool, int, bool, str]:
    """Locks first, and project files last. Then the nearest folder, and the main file."""
    name = posixpath.basename(path)
    depth = len(Path(_home(path)).parts)
    return name not in LOCK_FILES, name == PROJECT_FILE, -depth, name != "requirements.txt", path
