"""Files and folders: writing one whole, matching, seeing what has changed, and linking.

It imports only the standard library, as a cloud cluster's mailbox must start quickly.
"""

import contextlib
import fnmatch
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

FolderState = dict[str, tuple[int, int]]  # each path's size and time of change

_FOLDER = (-1, -1)  # a folder's state, which does not change with what it holds


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block ends well, so that no reader sees half
    of it. A link at `path` is replaced, not followed."""
    draft = path.with_name(f".trainpace-{uuid.uuid4().hex[:8]}")
    file = draft.open("xb")
    try:
        with file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names the path, or a folder that holds it."""
    return any(
        fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}/*")
        for pattern in patterns
    )


def is_folder(path: Path) -> bool:
    """False for a link to one."""
    return path.is_dir() and not path.is_symlink()


def is_environment(path: Path) -> bool:
    """Whether it is a virtual or a conda environment."""
    return (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()


def remove(path: Path) -> None:
    if is_folder(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def folder_state(folder: Path) -> FolderState:
    """Of all that the folder holds, at any depth, without following links."""
    return dict(_walk(folder, ""))


def _walk(folder: Path | str, prefix: str) -> Iterator[tuple[str, tuple[int, int]]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in (".git", "__pycache__"):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield prefix + entry.name, _FOLDER
                yield from _walk(entry.path, f"{prefix}{entry.name}/")
            else:
                status = entry.stat(follow_symlinks=False)
                yield prefix + entry.name, (status.st_size, status.st_mtime_ns)


def differing(state: FolderState, other: FolderState) -> list[str]:
    """The paths of `state` that `other` lacks or has otherwise, each folder before its content."""
    return [path for path in state if other.get(path) != state[path]]


def undo_additions(folder: Path, clean: FolderState) -> list[str]:
    """Remove what is new in the folder. Gives the paths that were changed or removed in it."""
    now = folder_state(folder)
    for path in now.keys() - clean.keys():
        remove(folder / path)
    return differing(clean, now)


def link_into(source: Path, target: Path) -> list[Path]:
    """Link `target` to `source`, and give the links that were made.

    A folder that is there already, as when git tracks data/README, gets links to what it lacks.
    """
    if not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(source)
        return [target]
    if source.is_dir() and is_folder(target):
        return [link for path in source.iterdir() for link in link_into(path, target / path.name)]
    return []


def repoint(link: Path, old: Path, new: Path) -> None:
    """Make a copied link that names a place under `old` name the same under `new`."""
    if link.is_symlink() and (target := link.readlink()).is_relative_to(old):
        link.unlink()
        link.symlink_to(new / target.relative_to(old))
