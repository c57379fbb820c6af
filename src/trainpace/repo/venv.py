"""Virtual environments that see the caller's packages behind their own."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from trainpace.model.errors import TrainpaceError
from trainpace.model.packages import normalised_name
from trainpace.repo.files import folder_state, remove, repoint, undo_additions

# Prints the fields of an Interpreter. Its arguments are the project's root and its package's name.
_DESCRIBE = """
import importlib.metadata as metadata, importlib.util, json, os, platform, re, site, sys, sysconfig
from urllib.parse import unquote, urlparse
def source(package):
    url = json.loads(package.read_text("direct_url.json") or "{}").get("url", "")
    return os.path.realpath(unquote(urlparse(url).path)) if url.startswith("file:") else ""
def modules(package):
    tops = {file.parts[0] for file in package.files or () if file.suffix == ".py"}
    return sorted({os.path.splitext(top)[0] for top in tops} - {"..", "."})
root, name = sys.argv[1:]
ours = [
    package for package in metadata.distributions()
    if (source(package) + "/").startswith(root + "/")
    or re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower() == name
]
sites = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
print(json.dumps({
    "build": sys.version,
    "prefix": sys.prefix,
    "base_prefix": sys.base_prefix,
    "search_path": [os.path.realpath(path) for path in sys.path if path],
    "markers": {
        "implementation_name": sys.implementation.name,
        "implementation_version": "%d.%d.%d" % sys.implementation.version[:3],
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "python_full_version": platform.python_version(),
        "python_version": "%d.%d" % sys.version_info[:2],
    },
    "sites": [path for path in sys.path if path in sites],
    "paths": [
        os.path.realpath(path) for path in sys.path
        if path and path not in sites and not path.startswith(os.path.dirname(os.__file__))
    ],
    "scripts": sysconfig.get_path("scripts"),
    "has_pip": importlib.util.find_spec("pip") is not None,
    "sees_project": bool(ours) or any(
        (os.path.realpath(path) + "/").startswith(root + "/")
        for path in sys.path if path and path not in sites
    ),
    "project_modules": [module for package in ours for module in modules(package)],
}))
"""
# Unlike PYTHONPATH, a .pth file also reaches `python -I` and commands that set their own path.
_BOOTSTRAP = (
    "import os; _file = os.environ.get('TRAINPACE_BOOTSTRAP'); "
    "_file and exec(compile(__import__('io').FileIO(_file).read(), _file, 'exec'), "
    "{'__name__': 'trainpace_bootstrap', '__file__': _file})"
)
_WRAPPER_MARK = "# trainpace: the caller's script, on this environment's Python"
_SOURCE_FOLDERS = ("src", ".", "python", "lib")  # of a checkout, the likeliest first
_NAME_SETTING = re.compile(r"""(?:^name\s*=\s*|\bname\s*=\s*["'])([\w.-]+)""", re.MULTILINE)


class PythonError(TrainpaceError):
    """The caller's Python could not describe itself, or make an environment."""


@dataclass(frozen=True)
class Interpreter:
    """A Python, and where it imports from."""

    path: str
    build: str  # its version, compiler and date
    prefix: str
    base_prefix: str
    search_path: list[str]  # all of sys.path
    markers: dict[str, str]  # those that may differ from trainpace's own
    sites: list[str]
    paths: list[str]  # where else it imports from, besides its standard library
    scripts: str
    has_pip: bool
    sees_project: bool  # the project is installed in it, editable or not
    project_modules: list[str]  # top-level names of an installed copy


def callers_python(root: Path, project: str) -> Interpreter:
    """The Python that the user's shell would run."""
    path = shutil.which("python") or shutil.which("python3") or sys.executable
    return describe(path, root, project)


def describe(path: str, root: Path, project: str) -> Interpreter:
    answer = _run([path, "-c", _DESCRIBE, str(root), project], f"ask {path} about its packages")
    return Interpreter(path, **json.loads(answer.splitlines()[-1]))


def create(folder: Path, caller: Interpreter, with_pip: bool) -> None:
    skip_pip = ["--without-pip"] if caller.has_pip or not with_pip else []
    _run([caller.path, "-m", "venv", *skip_pip, str(folder)], "make a virtual environment")
    _connect(folder, caller)


def is_ours(folder: Path) -> bool:
    """Whether `create` made it, so that its Python starts the bootstrap whatever the command."""
    return any(folder.glob("lib/*/site-packages/~trainpace.pth"))


def link_programs(folder: Path, other: Path) -> None:
    """Give an environment the programs of another that it lacks."""
    for program in other.glob("bin/*"):
        if not os.path.lexists(link := folder / "bin" / program.name):
            link.symlink_to(program)


def site_folder(folder: Path) -> Path:
    return next(folder.glob("lib/*/site-packages"))


def _connect(folder: Path, caller: Interpreter) -> None:
    """Point the environment at the caller's packages, wherever those are today."""
    # Python reads .pth files in order of name, so these come after the environment's own.
    lines = [f"import site; site.addsitedir({site!r})" for site in caller.sites]
    _write(site_folder(folder) / "~trainpace.pth", "\n".join([*lines, _BOOTSTRAP, ""]))
    # A launcher such as torchrun must start this environment's Python, not the caller's.
    for script in Path(caller.scripts).glob("*"):
        wrapper = folder / "bin" / script.name
        if is_python_script(script) and (
            not wrapper.exists() or _WRAPPER_MARK in _start_of(wrapper)
        ):
            python = shlex.quote(str(folder / "bin/python"))
            text = f'#!/bin/sh\n{_WRAPPER_MARK}\nexec {python} {shlex.quote(str(script))} "$@"\n'
            _write(wrapper, text, 0o755)


class EnvironmentCopy:
    """One side's own copy of a build's environment, so that no launch writes to the cached one."""

    def __init__(self, build: Path, made_in: Path, home: Path, caller: Interpreter) -> None:
        """`build` was at `made_in` when it was made. It and `home` each hold `env` and `tree`."""
        self.folder = home / "env"
        self._build, self._made_in, self._caller = build, made_in, caller
        self._fill()

    def reset(self) -> None:
        if undo_additions(self.folder, self._clean):
            remove(self.folder)
            self._fill()

    def _fill(self) -> None:
        shutil.copytree(self._build / "env", self.folder, symlinks=True)
        for path in folder_state(self.folder):
            repoint(self.folder / path, self._made_in, self.folder.parent)
        _relocate(self.folder, {self._made_in / "env": self.folder, self._made_in: self._build})
        _connect(self.folder, self._caller)
        self._clean = folder_state(self.folder)


def _relocate(folder: Path, moves: Mapping[Path, Path]) -> None:
    """Mend the paths that scripts and editable installs hold."""
    site = site_folder(folder)
    for path in (*folder.glob("bin/*"), *site.glob("*.pth"), *site.glob("__editable__*.py")):
        if path.is_file() and not path.is_symlink() and "\0" not in _start_of(path):
            data = mended = path.read_bytes()
            for old, new in moves.items():
                mended = mended.replace(bytes(old), bytes(new))
            if mended != data and b"\0" not in data:
                path.write_bytes(mended)


def project_name(folder: Path) -> str:
    """The name of the package in a folder, or "" if it declares none. Runs none of its code."""
    name = ""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        name = str(tomllib.loads((folder / "pyproject.toml").read_text())["project"]["name"])
    for file in ("setup.cfg", "setup.py"):
        with contextlib.suppress(OSError, ValueError):
            if not name and (match := _NAME_SETTING.search((folder / file).read_text())):
                name = match[1]
    return normalised_name(name)


def import_folders(checkout: Path) -> list[Path]:
    """Where a checkout may keep its top-level modules, the likeliest first."""
    return [checkout / name for name in _SOURCE_FOLDERS]


def module_homes(folders: Iterable[Path], modules: Iterable[str]) -> dict[str, Path]:
    """For each top-level module, the folder of the checkout to import it from."""
    homes = [home for folder in folders for home in import_folders(folder)]
    return {
        module: home
        for module in modules
        for home in reversed(homes)
        if (home / module / "__init__.py").exists() or (home / f"{module}.py").exists()
    }


def is_python_script(path: Path) -> bool:
    # The second form is how pip starts a script when the path is long or has a space.
    return re.match(r"#!(.*python|/bin/sh\n'''exec' .*python)", _start_of(path)) is not None


def _start_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(400).decode(errors="replace")
    except OSError:
        return ""


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.unlink(missing_ok=True)  # it may be a link to a file outside
    path.write_text(text)
    path.chmod(mode)


def _run(arguments: list[str], purpose: str) -> str:
    done = subprocess.run(arguments, capture_output=True, text=True, cwd="/", check=False)
    if done.returncode:
        raise PythonError(f"cannot {purpose}: {(done.stderr or done.stdout).strip()[-500:]}")
    return done.stdout
