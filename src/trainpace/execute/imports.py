"""Learns which packages a job imported, from the files that its processes loaded.

`bootstrap/sitecustomize.py` writes the log. Each line is `path` and a folder on sys.path, or `file`
and a module or shared library that was loaded, with a space between. A node runs this too.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from trainpace.execute.cleanup import scratch_folder
from trainpace.model.packages import ImportedModule
from trainpace.repo.distributions import distributions_in, editable_source, release_of

IMPORT_LOG = "TRAINPACE_IMPORT_LOG"

# In a RECORD: modules near the top, as under a namespace package, and shared libraries.
_LOADABLE = re.compile(r"^((?:[^/,\n]+/){0,3}[^/,\n]+\.py|[^,\n]+\.so[.\d]*),", re.MULTILINE)
_MAPPED_LIBRARY = re.compile(rb" (/.*-packages/.*\.so[.\d]*)$", re.MULTILINE)


class _Installed(NamedTuple):
    """The distributions in one folder, each as its name and release."""

    by_path: dict[str, tuple[str, str]]  # of a file, or of a top-level module that has no RECORD
    by_source: dict[Path, tuple[str, str]]  # the folder of an editable install


class ImportLog:
    """One launch's file, which every Python of the launch appends to."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._file = self._cleanup.enter_context(scratch_folder()) / "imports"
        self._file.touch()
        self._text = b""

    @property
    def variables(self) -> dict[str, str]:
        return {IMPORT_LOG: str(self._file)}

    def note_libraries(self, pids: Iterable[int]) -> None:
        """Before the job is stopped. cuDNN and NCCL are packages that no Python imports."""
        for pid in pids:
            with contextlib.suppress(OSError), self._file.open("ab") as log:
                paths = set(_MAPPED_LIBRARY.findall(Path(f"/proc/{pid}/maps").read_bytes()))
                log.write(b"".join(b"file %s\n" % path for path in paths))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._text = self._file.read_bytes()
        self._cleanup.close()

    def modules(self) -> list[ImportedModule] | None:
        """Once it is closed. None if no Python wrote to it.

        They are in the order of their last import, so a launcher's come before its trainer's.
        """
        lines = [line.partition(" ") for line in os.fsdecode(self._text).split("\n")]
        paths = dict.fromkeys(path for kind, _, path in lines if kind == "path")
        folders = [Path(path).resolve() for path in paths]
        if not folders:
            return None
        files = dict.fromkeys(path for kind, _, path in reversed(lines) if kind == "file")
        return list(_owners(map(Path, reversed(files)), {f: _installed(f) for f in folders}))


def _owners(files: Iterable[Path], installed: dict[Path, _Installed]) -> Iterator[ImportedModule]:
    sources = {path: it for each in installed.values() for path, it in each.by_source.items()}
    for link in files:
        file = link.parent.resolve() / link.name  # an installer may link each file to its cache
        folder = next((parent for parent in file.parents if parent in installed), None)
        path = file.relative_to(folder or file.parents[file.name == "__init__.py"])
        module = path.parts[0].partition(".")[0]
        by_path = installed[folder].by_path if folder else {}
        owner = by_path.get(path.as_posix()) or by_path.get(module)
        if not owner and "-packages/" not in str(file):
            owner = next((sources[parent] for parent in file.parents if parent in sources), None)
        if owner:
            yield ImportedModule(module, *owner)


def _installed(folder: Path) -> _Installed:
    try:
        return _read_folder(folder, folder.stat().st_mtime_ns)
    except (OSError, ValueError, TypeError, AttributeError):  # damaged metadata stops no run
        return _Installed({}, {})


@functools.lru_cache(64)
def _read_folder(folder: Path, changed: int) -> _Installed:
    """`changed` is the folder's time, which any install moves."""
    installed = _Installed({}, {})
    for name, package in distributions_in([str(folder)]):
        record, owner = package.read_text("RECORD"), (name, release_of(package))
        paths = _LOADABLE.findall(record) if record else []
        modules = [] if record else (package.read_text("top_level.txt") or "").split()
        installed.by_path.update(dict.fromkeys([*paths, *modules], owner))
        if source := editable_source(package):
            installed.by_source[source] = owner
    return installed
