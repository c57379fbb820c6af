"""Layers: packages that are installed once, in the cache, and come before an environment's own.

A layer is what is left of a virtual environment when its Python is taken away: `lib` and the
console scripts in `bin`. The bootstrap puts it on the path of whichever Python the job starts.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import Distribution
from pathlib import Path
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from trainpace.dependencies.installed import Installed
from trainpace.dependencies.installer import NotInstalled, installer_for
from trainpace.dependencies.requirement import Requirement
from trainpace.model.errors import first_few
from trainpace.model.packages import version_of
from trainpace.model.secrets import redact
from trainpace.repo import venv
from trainpace.repo.builds import RECORD, BuildCache
from trainpace.repo.conditions import digest, files_digest, fingerprint
from trainpace.repo.distributions import BUILD_FILE, origin_of
from trainpace.repo.files import is_environment, remove, replacing
from trainpace.repo.git import Repo

_GIT_URL = re.compile(r"git\+(?P<url>\w+://[^/]*/[^@#]*)(?:@(?P<ref>[^#]+))?(?:#.*)?")
_FIXED_ARCHIVE = re.compile(r"\.whl(?:#|$)|#sha\d+=")
_BUILD_OUTPUT = ("build", "dist", ".git", ".trainpace", "__pycache__")
_FIND_LINKS = re.compile(r"""(?i)find.links[='" \[]+(?:file://)?([^'"\n]+)""")
_SHEBANG = re.compile(rb"#!(?:/bin/sh\n'''exec' .*\n' '''|.*python.*)\n")


@dataclass(frozen=True)
class Layer:
    """What a side has once its requirements are installed."""

    folder: Path | None  # None where the environment has it all already
    installed: Installed  # with the environment's own
    names: tuple[str, ...]  # of the requirements, in their order
    own: Collection[str] = ()  # the packages in its folder


class Layers:
    """Finds or makes the layers over one Python, and holds them until `stack` closes."""

    def __init__(
        self,
        python: venv.Interpreter,
        cache: BuildCache,
        stack: contextlib.ExitStack,
        folder: Path,
        scratch: Path,
    ) -> None:
        """`folder` is where the user is. `scratch` does not exist yet."""
        self.python, self._cache, self._stack = python, cache, stack
        self.below = Installed(python.search_path, python.markers)
        self.installer = installer_for(python, self.below, folder, scratch / "pip")
        self._folder, self._scratch = folder, scratch
        self._fronts: dict[Path | None, Path] = {}
        self._newest: dict[Requirement, Version | None] = {}
        self._obtained: dict[object, Layer | NotInstalled] = {}

    def obtain(
        self, requirements: Sequence[Requirement], say: Callable[[str], None], without: str = ""
    ) -> Layer:
        """`without` is a package that the layer must not bring along, being the code under test."""
        request = *requirements, without
        if request not in self._obtained:
            try:
                self._obtained[request] = self._obtain(requirements, say, without)
            except NotInstalled as error:
                wanted = first_few(list(map(str, requirements)))
                self._obtained[request] = NotInstalled(f"cannot install {wanted}:\n{error}")
        if isinstance(outcome := self._obtained[request], NotInstalled):
            raise outcome
        return outcome

    def newest(self, requirements: Sequence[Requirement]) -> list[Version | None]:
        """The newest release that each allows, as far as the index says."""

        def ask(requirement: Requirement) -> Version | None:
            with contextlib.suppress(NotInstalled):  # installing it will give the reason
                return next(self.installer.releases(requirement), None)
            return None

        unknown = [each for each in dict.fromkeys(requirements) if each not in self._newest]
        with ThreadPoolExecutor(8 if self.python.has_pip else 1) as threads:
            self._newest.update(zip(unknown, threads.map(ask, unknown), strict=True))
        return [self._newest[requirement] for requirement in requirements]

    def has(self, requirement: Requirement) -> bool:
        """Whether the environment meets it already."""
        package = self.below.distributions.get(requirement.name)
        if package and requirement.location and self._was_set_up(package):
            origin = origin_of(package)
            revision = origin.get("vcs_info", {}).get("requested_revision")
            ending = f"@{revision}" if revision else unquote(origin.get("url", "")).split("/")[-1]
            if ending and unquote(requirement.location).partition("#")[0].endswith(ending):
                return True
        return requirement.is_met_by(self.below.releases.get(requirement.name))

    def front(self, given: Path | None) -> Path:
        """An environment of trainpace's making over the Python, whose bootstrap no variable or flag
        turns off. `given` is the one that would be on PATH."""
        if given and venv.is_ours(given) and given.samefile(self.python.prefix):
            return given
        if given not in self._fronts:
            folder = self._fronts[given] = self._scratch / f"front{len(self._fronts)}"
            venv.create(folder, self.python, with_pip=False)
            if given:
                venv.link_programs(folder, given)
        return self._fronts[given]

    def _was_set_up(self, package: Distribution) -> bool:
        """Whether this revision's own `setup` installed it."""
        prefix = Path(self.python.prefix).resolve()
        return venv.is_ours(prefix) and Path(str(package.locate_file(""))).is_relative_to(prefix)

    def _obtain(
        self, requirements: Sequence[Requirement], say: Callable[[str], None], without: str
    ) -> Layer:
        ranges = [r for r in requirements if not r.is_exact and (r.wants_newest or not self.has(r))]
        newest = dict(zip(ranges, self.newest(ranges), strict=True))
        wanted = [self._past_installed(each, newest.get(each)) for each in requirements]
        if all(self.has(each) and not each.extras for each in wanted):
            return Layer(None, self.below, tuple(each.name for each in wanted))
        identities = [self._identity(each) for each in wanted]
        over = [self.python.build, self.python.markers, self.below.releases]
        # Secrets do not count, as they are renewed from job to job.
        settings = redact(self._settings)
        key = digest([over, settings, identities, list(map(str, newest.values())), without])[:16]
        with self._cache.making(key):
            for entry in self._cache.builds(key):
                with contextlib.ExitStack() as holding:
                    holding.enter_context(self._cache.using(entry))
                    if (entry / RECORD).exists():
                        self._stack.push(holding.pop_all())
                        os.utime(entry)  # which marks it as just used
                        say("using the cached layer")
                        return self._read(entry)
                self._cache.discard(entry)
            lacking = [each for each in wanted if not self.has(each)] or wanted
            say(f"installing {first_few(list(map(str, lacking)))}")
            entry = self._made(key, wanted, without)
        self._cache.trim()
        return self._read(entry)

    def _past_installed(self, requirement: Requirement, newest: Version | None) -> Requirement:
        """An installer leaves a release alone that is in range, so the range must exclude it."""
        if not (newest and self.has(requirement)):
            return requirement
        present = self.below.releases[requirement.name]
        older = SpecifierSet(f"<={newest.public},!={newest.public}")
        if Requirement(requirement.name, older).is_met_by(present):
            other = SpecifierSet(f"!={version_of(present)}")
            return replace(requirement, versions=requirement.versions & other)
        return requirement

    def _made(self, key: str, requirements: Sequence[Requirement], without: str) -> Path:
        entry = self._cache.name_build(key)
        try:
            with contextlib.ExitStack() as holding:
                holding.enter_context(self._cache.using(entry))
                names = self._install(entry / "layer", requirements, without)
                with replacing(entry / RECORD) as file:
                    file.write(json.dumps({"names": names}).encode())
                self._stack.push(holding.pop_all())
        except BaseException:
            self._cache.discard(entry)
            raise
        return entry

    def _read(self, entry: Path) -> Layer:
        names = json.loads((entry / RECORD).read_text())["names"]
        site = venv.site_folder(entry / "layer")
        own = Installed([str(site)], self.python.markers).releases
        return Layer(entry / "layer", self.below.under(site), tuple(names), own)

    def _install(self, layer: Path, requirements: Sequence[Requirement], without: str) -> list[str]:
        """Gives the name of each requirement."""
        venv.create(layer, self.python, with_pip=False)
        site, installer = venv.site_folder(layer), self.installer
        scaffolding = {path: path.lstat().st_mtime_ns for path in layer.glob("bin/*")}
        with installer.opened(layer):
            named = [self._by_name(layer, each) for each in requirements]
            # Each is sought where its own file says, and so never on a public index by mistake.
            first, *others = sorted({each.index for each in named})
            for index in others:
                lacking = [r.argument for r in named if r.index == index and not self.has(r)]
                if lacking:
                    installer.install_alone(layer, lacking, index)
            installer.install(layer, [each.argument for each in named], first)
        own = Installed([str(site)], self.python.markers)
        present = self.below.releases | own.releases
        for requirement in named:
            if not requirement.is_met_by(release := present.get(requirement.name)):
                raise NotInstalled(
                    f"the installer's settings left {requirement.name} at {release or 'nothing'}"
                )
        names = [each.name for each in named]
        for name, package in own.distributions.items():
            if name == without and name not in names:
                for top in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
                    remove(site / top)
            elif origin_of(package) and self.below.releases.get(name) == package.version:
                record = next(file for file in package.files or () if file.name == "RECORD")
                build = files_digest(record.read_text().splitlines())[:6]
                Path(record.locate()).with_name(BUILD_FILE).write_text(f"build {build}")
        # Else this side alone would compile its modules in its launches. Not all are valid Python.
        compiling = [self.python.path, "-I", "-m", "compileall", "-qq", "-j0", "-x/tests?/"]
        subprocess.run([*compiling, str(site)], capture_output=True, check=False)
        _take_python_away(layer, scaffolding)
        return names

    def _by_name(self, layer: Path, requirement: Requirement) -> Requirement:
        """A location is installed first. pip would pass it over for a copy of the same version."""
        if not requirement.location:
            return requirement
        name = requirement.name
        if self.has(requirement):
            version = self.below.distributions[name].version
        else:
            before = set(venv.site_folder(layer).glob("*.dist-info/direct_url.json"))
            self.installer.install_alone(layer, [requirement.argument], requirement.index)
            added = set(venv.site_folder(layer).glob("*.dist-info/direct_url.json")) - before
            if len(added) != 1:
                raise NotInstalled(f"{requirement} is a package that is asked for twice")
            name, _, version = added.pop().parent.stem.partition("-")
        exact = Requirement.exactly(name, version)
        return replace(exact, extras=requirement.extras, index=requirement.index)

    @functools.cached_property
    def _settings(self) -> str:
        return self.installer.settings()

    def _identity(self, requirement: Requirement) -> list[str]:
        """What decides which code it gives. One that cannot be known is never the same twice."""
        location, content = requirement.location, ""
        if path := requirement.path:
            inside = (
                p for p in path.glob("*") if not (p.name in _BUILD_OUTPUT or is_environment(p))
            )
            return [fingerprint(inside if path.is_dir() else [path]), requirement.extras]
        if git := _GIT_URL.fullmatch(location):
            tip = Repo(self._folder).ask("ls-remote", "--", git["url"], git["ref"] or "HEAD")
            content = uuid.uuid4().hex if tip is None else tip
        elif location and not _FIXED_ARCHIVE.search(location):
            content = uuid.uuid4().hex
        elif not location:
            # In a folder of wheels, a version is often built again under the same number.
            places = _FIND_LINKS.findall("\n".join([self._settings, *requirement.index]))
            places += [word.removeprefix("file://") for place in places for word in place.split()]
            pattern = requirement.name.replace("-", "[-_.]") + "-*"
            files = (file for place in set(places) for file in (self._folder / place).glob(pattern))
            content = fingerprint(f for f in files if _may_be(f, requirement))
        index = [flag for flag in requirement.index if not flag.startswith("--find-links=/")]
        return [str(requirement), requirement.extras, content, *redact(index)]


def _may_be(file: Path, requirement: Requirement) -> bool:
    version = re.search(r"-(\d[^-]*?)(?:-|\.tar|\.zip)", file.name)
    return version is None or requirement.is_met_by(version[1])


def _take_python_away(layer: Path, scaffolding: dict[Path, int]) -> None:
    """Its scripts then start the Python on PATH, and it can be moved or sent to a node."""
    for script in list(layer.glob("bin/*")):
        if scaffolding.get(script) == script.lstat().st_mtime_ns:
            remove(script)
        elif venv.is_python_script(script):
            script.write_bytes(_SHEBANG.sub(b"#!/usr/bin/env python\n", script.read_bytes(), 1))
    for path in [*venv.site_folder(layer).glob("~*.pth"), layer / "pyvenv.cfg", layer / "pip.conf"]:
        remove(path)
