"""A node's own copy of a folder on trainpace's machine, put back as it was before each launch."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from trainpace.model.errors import TrainpaceError
from trainpace.repo.files import folder_state, remove, undo_additions

# What a folder holds, by path, with each folder before its content. An entry is [FOLDER],
# [LINK, target] or [FILE, size, time of change in ns, mode].
Entries = dict[str, list[Any]]
FOLDER, LINK, FILE = "folder", "link", "file"

_PATH_FILE = "lib/*/site-packages/~trainpace.pth"  # which only an environment of trainpace's has

_LINKED_FROM = 64 << 20  # bytes; a file this large is linked to, where the node can see it
_SITE_LINE = re.compile(r"^import site; site\.addsitedir\((.*)\)\n", re.MULTILINE)
_WRAPPER_LINE = re.compile(rb"(?m)^(exec .*/bin/python'? '?)/.*(/[^/]+ \"\$@\")$")
_DESCRIBE_PYTHON = """
import site, sys, sysconfig
sites = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
print(["python%d.%d" % sys.version_info[:2], sysconfig.get_path("scripts"), sites])
"""


class Mirror:
    """A copy of `origin` in `folder`, beside untouched files to restore it from.

    What the node sees of `origin` on a shared disk is taken from there; the rest is `wanted`.
    Links to paths that the node lacks are `absent`, and left out.
    """

    def __init__(self, home: Path, origin: Path, entries: Entries) -> None:
        self.origin, self.folder = origin, home / "tree"
        self.wanted: list[str] = []
        self.absent: list[str] = []
        self._kept = home / "kept"
        self._entries: Entries = {}
        self._kept.mkdir(parents=True)
        self.folder.mkdir()
        self._clean = folder_state(self.folder)
        for path, entry in entries.items():
            if entry[0] == FOLDER:
                (self._kept / path).mkdir()
            elif entry[0] == LINK:
                if entry[1].startswith("/") and not os.path.exists(entry[1]):  # noqa: PTH110
                    self.absent.append(path)
                    continue
            elif not _is_shared(origin / path, *entry[1:3]):
                self.wanted.append(path)
                (self._kept / path).touch()
            elif entry[1] >= _LINKED_FROM:
                entry = [LINK, str(origin / path)]
            else:
                shutil.copyfile(origin / path, self._kept / path)
            self._entries[path] = entry

    def write(self, path: str, offset: int, data: bytes) -> None:
        """Take a piece of a file that is wanted."""
        with (self._kept / path).open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def restore(self) -> None:
        self.folder.mkdir(exist_ok=True)
        # Folders come first, which matters: one may have become a link that leads out of the copy.
        for path in undo_additions(self.folder, self._clean):
            remove(self.folder / path)
        for path, entry in self._entries.items():
            target = self.folder / path
            if os.path.lexists(target):
                continue
            if entry[0] == FOLDER:
                target.mkdir()
            elif entry[0] == LINK:
                target.symlink_to(entry[1])
            else:
                shutil.copyfile(self._kept / path, target)
                target.chmod(entry[3])
                os.utime(target, ns=(entry[2], entry[2]))
        self._clean = folder_state(self.folder)


def _is_shared(path: Path, size: int, changed: int) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (size, changed) and os.access(path, os.R_OK)


def adapt_venv(folder: Path, origin: Path) -> None:
    """Make an environment that `setup` built at `origin`, on trainpace's machine, work here.

    It holds only what `setup` installed, and sees another Python's packages behind its own. Where
    the node lacks that Python, the node's own takes its place.
    """
    path_file = next(folder.glob(_PATH_FILE))
    sites = [ast.literal_eval(text) for text in _SITE_LINE.findall(path_file.read_text())]
    is_shared = (folder / "bin/python").exists() and all(map(os.path.isdir, sites))
    scripts = None if is_shared else _move_to_nodes_python(folder, path_file)
    for script in (folder / "bin").iterdir():
        if script.is_file() and not script.is_symlink():
            text = script.read_bytes()
            if text.startswith(b"#!"):
                text = text.replace(bytes(origin), bytes(folder))
                if scripts:  # torchrun and the like, which stand in for the other Python's
                    text = _WRAPPER_LINE.sub(lambda line: line[1] + scripts + line[2], text)
                script.write_bytes(text)


def _move_to_nodes_python(folder: Path, path_file: Path) -> bytes:
    """Gives the folder of that Python's scripts."""
    python = shutil.which("python") or sys.executable
    description = _run(python, "-c", _DESCRIBE_PYTHON).splitlines()[-1]
    version, scripts, sites = ast.literal_eval(description)
    if version != path_file.parts[-3]:
        raise TrainpaceError(
            f"`setup` was built for {path_file.parts[-3]}, and its {python} is {version}; "
            "run trainpace with the same version first on PATH"
        )
    for old in folder.glob("bin/python*"):
        if old.is_symlink():
            old.unlink()
    _run(python, "-m", "venv", "--without-pip", str(folder))
    lines = [f"import site; site.addsitedir({site!r})\n" for site in sites]
    path_file.write_text("".join(lines) + _SITE_LINE.sub("", path_file.read_text()))
    return os.fsencode(scripts)


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, cwd="/", check=False)
    if done.returncode:
        raise TrainpaceError(f"cannot use its {command[0]}: {(done.stderr + done.stdout)[-300:]}")
    return done.stdout
