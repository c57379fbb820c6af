"""pip and uv: listing a package's releases, and installing into a layer, by the user's settings."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from trainpace.dependencies.installed import Installed
from trainpace.dependencies.requirement import Requirement
from trainpace.execute.cleanup import scratch_folder
from trainpace.execute.environment import PASS_ENV, site_environment, without_credentials
from trainpace.execute.local import run_to_end
from trainpace.model.errors import TrainpaceError
from trainpace.model.machine import RunEnvironment
from trainpace.model.secrets import redact
from trainpace.repo import venv
from trainpace.repo.files import remove

_SETTING = re.compile(r"(?:PIP|UV)_.*")
_ABOUT_SOURCES = re.compile(r"index|url|find.links|://|^\s+/", re.IGNORECASE)
_ERROR = re.compile(r"\s*(?:ERROR:|error:|×)")
_ADVICE = re.compile(
    r"\s*(?:WARNING|DEPRECATION|\[notice\]|note:|hint:|To fix this"
    r"|\d\. (?:loosen|remove))|[\s│╰─>]*$"
)
_OTHER_PYTHON = re.compile(r"requires a different Python|does not satisfy Python")
_REASON_LINES = 10
_REASON_WIDTH = 300  # characters; pip lists every release that there is
_STAND_IN = "trainpace stand-in\n"


class NotInstalled(TrainpaceError):
    """A side cannot have what was asked for."""

    @property
    def in_one_line(self) -> str:
        return " ".join(str(self).split())

    @property
    def is_for_another_python(self) -> bool:
        return _OTHER_PYTHON.search(str(self)) is not None


class Installer(ABC):
    """Installs over one Python's environment, which it only reads."""

    def __init__(self, python: venv.Interpreter, installed: Installed, folder: Path) -> None:
        """`folder` is where the user is, which settings may be relative to."""
        self._python, self._installed, self._site = python, installed, RunEnvironment(folder)

    @abstractmethod
    def releases(self, requirement: Requirement, prereleases: bool = False) -> Iterator[Version]:
        """Those in its range, newest first, without what is yanked or for another Python."""

    def settings(self) -> str:
        """Where it looks for packages, as text that may hold credentials."""
        texts = (file.read_text(errors="replace") for file in self._files() if file.is_file())
        lines = [line for text in texts for line in text.splitlines()]
        lines += map("=".join, sorted(_variables().items()))
        return "\n".join(filter(_ABOUT_SOURCES.search, lines))

    @abstractmethod
    def _files(self) -> list[Path]:
        """That may hold its settings, by its documentation."""

    @abstractmethod
    def opened(self, layer: Path) -> contextlib.AbstractContextManager[None]:
        """Inside, the layer's environment seems to hold all that lies below it."""

    @abstractmethod
    def install(self, layer: Path, arguments: Sequence[str], index: Sequence[str]) -> None:
        """Resolve them, and install what the environment does not have."""

    @abstractmethod
    def install_alone(self, layer: Path, arguments: Sequence[str], index: Sequence[str]) -> None:
        """Without their dependencies, and even if the environment has the same versions."""

    def _run(self, command: Sequence[str]) -> None:
        with scratch_folder() as folder:
            if run_to_end(tuple(command), self._site, folder / "log", _variables()):
                raise NotInstalled(_reason((folder / "log").read_text(errors="replace")))

    def _ask(self, command: Sequence[str], text: str = "") -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            command,
            input=text,
            cwd=self._site.folder,
            env=site_environment(self._site, {**_variables(), "NO_COLOR": "1"}),
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )


class Pip(Installer):
    """The environment's own pip, which removes nothing outside the environment that it runs in."""

    def __init__(
        self, python: venv.Interpreter, installed: Installed, folder: Path, scratch: Path
    ) -> None:
        super().__init__(python, installed, folder)
        self._scratch = scratch

    def releases(self, requirement: Requirement, prereleases: bool = False) -> Iterator[Version]:
        flags = ["--no-input", *requirement.index, *["--pre"] * prereleases]
        done = self._ask([*self._pip, "index", "versions", *flags, requirement.name])
        listed = re.search(r"^Available versions: (.*)", done.stdout, re.MULTILINE)
        if not listed:
            raise NotInstalled(_reason(done.stderr or done.stdout))
        versions = []
        for text in listed[1].split(", "):
            with contextlib.suppress(InvalidVersion):
                versions.append(Version(text))
        allowed = (v for v in versions if requirement.versions.contains(v, prereleases=True))
        return iter(
            sorted((v for v in allowed if prereleases or not v.is_prerelease), reverse=True)
        )

    def _files(self) -> list[Path]:
        folders = [folder / "pip" for folder in _config_folders()]
        folders += [Path("/etc"), Path.home() / ".pip", Path(self._python.prefix)]
        return [*(f / "pip.conf" for f in folders), Path(os.environ.get("PIP_CONFIG_FILE", ""))]

    @contextlib.contextmanager
    def opened(self, layer: Path) -> Iterator[None]:
        own_settings = Path(self._python.prefix, "pip.conf")
        if own_settings.exists():  # a link, as it may hold credentials
            (layer / "pip.conf").symlink_to(own_settings)
        if not self._python.has_pip:
            (venv.site_folder(layer) / "~~pip.pth").write_text(str(self._own_pip))
        yield

    def install(self, layer: Path, arguments: Sequence[str], index: Sequence[str]) -> None:
        self._install(layer, [*index, "--", *arguments])

    def install_alone(self, layer: Path, arguments: Sequence[str], index: Sequence[str]) -> None:
        self._install(layer, ["--no-deps", "--ignore-installed", *index, "--", *arguments])

    def _install(self, layer: Path, arguments: Sequence[str]) -> None:
        # The user's settings may name another place to install to.
        place = ["--no-user", "--target=", "--root=/", f"--prefix={layer}"]
        quietly = ["--no-input", "--no-color", "--progress-bar=off", "--disable-pip-version-check"]
        python = str(layer / "bin/python")
        pip = ["env", "-u", "PIP_PYTHON", python, "-m", "pip", "install"]
        self._run([*pip, *place, *quietly, "--no-compile", "--no-warn-conflicts", *arguments])

    @functools.cached_property
    def _pip(self) -> list[str]:
        python = self._python.path if self._python.has_pip else self._own_python
        return [str(python), "-m", "pip", "--disable-pip-version-check"]

    @functools.cached_property
    def _own_python(self) -> Path:
        """For an environment without pip, one that has it."""
        venv.create(self._scratch, self._python, with_pip=True)
        return self._scratch / "bin/python"

    @property
    def _own_pip(self) -> Path:
        """A folder with pip alone. The setuptools beside it must not pass for the job's."""
        if not (folder := self._own_python.parents[1] / "alone").exists():
            folder.mkdir()
            (folder / "pip").symlink_to(venv.site_folder(self._scratch) / "pip")
        return folder


class Uv(Installer):
    """uv, which sees only the packages in an environment's own folder, and has no list command."""

    def releases(self, requirement: Requirement, prereleases: bool = False) -> Iterator[Version]:
        flags = ["--no-deps", "--no-header", "--no-annotate", "--python", self._python.path]
        flags += [f"--prerelease={'allow' if prereleases else 'disallow'}", *requirement.index]
        # It takes a yanked release only for `==`.
        below = SpecifierSet()
        while True:
            text = f"{requirement.name}{requirement.versions & below}"
            done = self._ask(["uv", "pip", "compile", *flags, "-"], text)
            if not (chosen := re.search(r"^\S+==(\S+)", done.stdout, re.MULTILINE)):
                if "No solution found" in done.stderr and "not found in" not in done.stderr:
                    return
                raise NotInstalled(_reason(done.stderr))
            yield (version := Version(chosen[1]))
            below = SpecifierSet(f"<={version.public},!={version.public}")

    def _files(self) -> list[Path]:
        folders = [self._site.folder, *self._site.folder.parents, Path("/etc/uv")]
        folders += (folder / "uv" for folder in _config_folders())
        files = [folder / name for folder in folders for name in ("uv.toml", "pyproject.toml")]
        return [*files, Path(os.environ.get("UV_CONFIG_FILE", ""))]

    @contextlib.contextmanager
    def opened(self, layer: Path) -> Iterator[None]:
        """Each package below gets a stand-in that has its metadata and no files."""
        site = venv.site_folder(layer)
        for name, package in self._installed.distributions.items():
            folder = site / f"{name.replace('-', '_')}-{package.version}.dist-info"
            folder.mkdir()
            extras = package.metadata.get_all("Provides-Extra") or ()
            fields = [f"Name: {name}", f"Version: {package.version}"]
            fields += [f"Requires-Dist: {text}" for text in package.requires or ()]
            fields += [f"Provides-Extra: {extra}" for extra in extras]
            (folder / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *fields, ""]))
            (folder / "INSTALLER").write_text(_STAND_IN)
            files = ("METADATA", "INSTALLER", "RECORD")
            (folder / "RECORD").write_text("".join(f"{folder.name}/{file},,\n" for file in files))
        yield
        for mark in list(site.glob("*.dist-info/INSTALLER")):
            if mark.read_text() == _STAND_IN:
                remove(mark.parent)

    def install(self, layer: Path, arguments: Sequence[str], index: Sequence[str]) -> None:
        # Copies, since the layer is compiled and must outlive uv's own cache.
        flags = ["--python", str(layer / "bin/python"), "--link-mode=copy", "--color=never"]
        self._run(["uv", "pip", "install", *flags, "--no-progress", *index, "--", *arguments])

    def install_alone(self, layer: Path, arguments: Sequence[str], index: Sequence[str]) -> None:
        self.install(layer, arguments, ["--no-deps", "--reinstall", *index])


def installer_for(
    python: venv.Interpreter, installed: Installed, folder: Path, scratch: Path
) -> Installer:
    """The one that the user's variables name an index for, or else their usual one."""
    named = {name.partition("_")[0] for name in _variables() if _ABOUT_SOURCES.search(name)}
    marks = [
        (each.read_text("INSTALLER") or "").strip() for each in installed.distributions.values()
    ]
    is_uvs = not python.has_pip or marks.count("uv") > marks.count("pip")
    if shutil.which("uv") and (named == {"UV"} or (is_uvs and named != {"PIP"})):
        return Uv(python, installed, folder)
    return Pip(python, installed, folder, scratch)


def why_not_for_pins() -> str:
    """Why code under test may not choose what is installed, if so.

    Installing runs a package's code, which must not get a forge's token. And without the variable
    that holds it, a private name would be sought on another index.
    """
    kept = without_credentials(os.environ)
    withheld = next((name for name in _variables() if name not in kept), None)
    if withheld is None:
        return ""
    return (
        f"no pin was installed, as {withheld} holds a token that is kept from code under test "
        f"(to allow it, name that variable in {PASS_ENV})"
    )


def _config_folders() -> list[Path]:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [home, *map(Path, shared), Path.home() / "Library/Application Support"]


def _variables() -> Mapping[str, str]:
    return {name: value for name, value in os.environ.items() if _SETTING.fullmatch(name)}


def _reason(output: str) -> str:
    """The installer's own words, from its first error on."""
    lines = redact(output).splitlines()
    first = next((number for number, line in enumerate(lines) if _ERROR.match(line)), 0)
    # Of an index that cannot be reached, pip says in the end only that it has no such release.
    trouble = [
        line for line in lines[:first] if re.search("Retrying|Could not fetch|40[13]\\b", line)
    ]
    kept = [*trouble[-1:], *(line for line in lines[first:] if not _ADVICE.match(line))]
    if len(kept) > _REASON_LINES:
        kept[2 : 2 - _REASON_LINES] = ["…"]
    return "\n".join(_clipped(" ".join(line.split())) for line in kept) or "it gave no reason"


def _clipped(line: str) -> str:
    half = _REASON_WIDTH // 2
    return line if len(line) <= _REASON_WIDTH else f"{line[:half]} … {line[-half:]}"
