"""A revision's files: which they are, and a copy of them that is put back after every launch."""

import functools
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from trainpace.model.errors import TrainpaceError
from trainpace.repo.files import (
    folder_state,
    is_folder,
    link_into,
    matches,
    remove,
    repoint,
    undo_additions,
)
from trainpace.repo.git import LINK_MODE, Repo, git, split_fields

MAX_UNCOMMITTED_BYTES = 2 << 30  # more than this is a data set, which every side would copy
_NEVER_CODE = {"__pycache__", ".trainpace", ".git"}

_CodeTest = Callable[[str], bool]  # whether an untracked path could be part of the project


@dataclass(frozen=True)
class PinnedRepo:
    """The repository or one of its submodules, at a commit, and where its files go."""

    repo: Repo
    commit: str
    prefix: str  # empty, or a folder with its final slash


@dataclass
class Snapshot:
    """The files of one revision, or of the working tree, submodules included."""

    root: Path
    commit: str | None = None
    files: dict[str, str] = field(default_factory=dict)  # each path's mode and content hash
    repos: list[PinnedRepo] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # differ from the commits; absent if deleted
    moved_submodule: bool = False

    @property
    def dirty(self) -> bool:
        return bool(self.changed) or self.moved_submodule

    def digest(self, paths: Iterable[str]) -> str:
        listing = "\0".join(f"{path}\0{self.files[path]}" for path in sorted(paths))
        return hashlib.sha256(os.fsencode(listing)).hexdigest()

    def read(self, path: str) -> bytes:
        """One of its files. A link is followed within the revision."""
        if path in self.changed:
            return (self.root / path).read_bytes()
        pinned = max((r for r in self.repos if path.startswith(r.prefix)), key=lambda r: r.prefix)
        name = f"{pinned.commit}:{path.removeprefix(pinned.prefix)}\n"
        batch = ("cat-file", "--batch", "--follow-symlinks")
        header, _, data = git(pinned.repo.root, *batch, data=os.fsencode(name)).partition(b"\n")
        return data[:-1] if b" blob " in header else b""

    def paths_unlike(self, other: "Snapshot") -> set[str]:
        """Those that only one of the two has, or that differ in content or mode."""
        return {path for path, _ in self.files.items() ^ other.files.items()}

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """Files that are named by a pattern, or lie in a folder that is."""
        return [path for path in self.files if matches(path, patterns)]


def snapshot_commit(repo: Repo, commit: str) -> Snapshot:
    snapshot = Snapshot(repo.root, commit)
    _add_repo(snapshot, PinnedRepo(repo, commit, ""), None)
    return snapshot


def snapshot_working_tree(repo: Repo, leave_out: Sequence[Path] = ()) -> Snapshot:
    """HEAD with the uncommitted and untracked changes. Ignored files are no part of it."""
    commit = repo.resolve("HEAD")
    snapshot = Snapshot(repo.root, commit)
    _add_repo(snapshot, PinnedRepo(repo, commit, ""), _code_test(repo.root, leave_out))
    return snapshot


def snapshot_folder(root: Path, leave_out: Sequence[Path] = ()) -> Snapshot:
    """A project that is not in git."""
    snapshot, is_code = Snapshot(root), _code_test(root, leave_out)
    for folder, folders, files in os.walk(root):
        here = Path(folder).relative_to(root)
        folders[:] = [name for name in folders if is_code((here / name).as_posix())]
        # A link to a folder is listed with the folders, and is not walked. As in git, it is a file.
        files += [name for name in folders if (root / here / name).is_symlink()]
        snapshot.changed += filter(is_code, ((here / name).as_posix() for name in files))
    return snapshot


def with_content(snapshot: Snapshot) -> Snapshot:
    """Hash the changed files, which only a snapshot that is copied or built needs."""
    files = {path: snapshot.root / path for path in snapshot.changed}
    present = {path: file for path, file in files.items() if file.is_file() or file.is_symlink()}
    sizes = {path: file.lstat().st_size for path, file in present.items()}
    if sum(sizes.values()) > MAX_UNCOMMITTED_BYTES:
        raise TrainpaceError(
            f"uncommitted files, the largest being {max(sizes, key=sizes.__getitem__)}, are over "
            f"{MAX_UNCOMMITTED_BYTES >> 30} GiB; have git ignore data, and name it in `link`"
        )
    for path in snapshot.changed:
        snapshot.files.pop(path, None)
    snapshot.files |= {path: _mode_and_hash(file) for path, file in present.items()}
    return snapshot


def _code_test(root: Path, leave_out: Sequence[Path]) -> _CodeTest:
    @functools.cache
    def is_code(path: str) -> bool:
        here, parent = root / path, str(PurePosixPath(path).parent)
        if here.name in _NEVER_CODE or here in leave_out or (here / "pyvenv.cfg").exists():
            return False
        return parent == "." or is_code(parent)

    return is_code


def _add_repo(snapshot: Snapshot, pinned: PinnedRepo, is_code: _CodeTest | None) -> None:
    """With `is_code`, what is on disk wins over the commit."""
    repo, prefix = pinned.repo, pinned.prefix
    snapshot.repos.append(pinned)
    submodules: dict[str, str | None] = {}  # the commit that is recorded for each, if any
    for path, entry in repo.tree(pinned.commit, "-r").items():
        if entry.kind == "commit":
            submodules[path] = entry.hash
        else:
            snapshot.files[prefix + path] = f"{entry.mode} {entry.hash}"
    if is_code:
        flags = ("--porcelain", "-z", "-uall", "--no-renames", "--ignore-submodules=dirty")
        for line in split_fields(git(repo.root, "status", *flags)):
            path = line[3:].rstrip("/")
            if line.startswith("??") and not is_code(prefix + path):
                continue
            if path in submodules or (repo.root / path / ".git").exists():
                submodules.setdefault(path, None)
            else:
                snapshot.changed.append(prefix + path)
    for path, recorded in submodules.items():
        if commit := _submodule_commit(repo, path, None if is_code else recorded):
            snapshot.moved_submodule |= commit != recorded
            submodule = PinnedRepo(Repo(repo.root / path), commit, f"{prefix}{path}/")
            _add_repo(snapshot, submodule, is_code)


def _submodule_commit(repo: Repo, path: str, wanted: str | None) -> str | None:
    """The commit that is wanted, or else the one on disk.

    A submodule that the user never checked out is empty for them, and so it is for both sides.
    """
    submodule = Repo(repo.root / path)
    if not (submodule.root / ".git").exists():
        return None
    commit = submodule.commit(wanted or "HEAD")
    if wanted and not commit:
        raise TrainpaceError(
            f"the submodule {path} lacks commit {wanted}; get it with: "
            f"git -C '{submodule.root}' fetch origin {wanted}"
        )
    return commit


def _mode_and_hash(file: Path) -> str:
    """As git would list it, so that committing a tree does not make it look new to the cache."""
    if file.is_symlink():
        mode, content = LINK_MODE, os.fsencode(file.readlink())
    else:
        mode, content = "100755" if file.stat().st_mode & 0o100 else "100644", file.read_bytes()
    digest = hashlib.sha1(b"blob %d\0" % len(content), usedforsecurity=False)
    digest.update(content)
    return f"{mode} {digest.hexdigest()}"


@dataclass(frozen=True)
class BuildProducts:
    """What `setup` made or changed in a tree."""

    tree: Path
    paths: Sequence[str]  # each folder comes before what it holds
    made_in: Path  # where the tree was then


class WorkTree:
    """A snapshot in a folder of its own, with the suite's links and a build's products."""

    def __init__(
        self,
        snapshot: Snapshot,
        folder: Path,
        links: Sequence[str] = (),
        products: BuildProducts | None = None,
    ) -> None:
        self.folder = folder
        self._snapshot, self._links, self._products = snapshot, links, products
        self._fill({})

    def reset(self) -> None:
        """Undo what a launch wrote, so that the next finds no checkpoint or result of it."""
        if changed := undo_additions(self.folder, self._clean):
            used = self.folder.rename(self.folder.with_name(f"used-{uuid.uuid4().hex[:6]}"))
            self._fill({path: used / path for path in self._clean.keys() - changed})
            remove(used)

    def _fill(self, intact: Mapping[str, Path]) -> None:
        lay_out(self._snapshot, self.folder, self._links)
        if self._products:
            self._add_products(self._products, intact)
        self._clean = folder_state(self.folder)

    def _add_products(self, products: BuildProducts, intact: Mapping[str, Path]) -> None:
        """As copies: through a hard link, a launch would write to the cached build.

        A build can hold many gigabytes, so copies that are still `intact` are moved over.
        """
        for path in products.paths:
            made, target = products.tree / path, self.folder / path
            if is_folder(made) and is_folder(target):
                continue
            remove(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            if is_folder(made):
                target.mkdir()
            elif path in intact:
                intact[path].rename(target)
            else:
                shutil.copy2(made, target, follow_symlinks=False)
                repoint(target, products.made_in, self.folder)


def lay_out(snapshot: Snapshot, folder: Path, links: Sequence[str]) -> list[Path]:
    """Export a tree to run in on this machine. Gives its symbolic links that lead out of it."""
    export(snapshot, folder)
    outward = []
    for path, mode_and_hash in snapshot.files.items():
        link = folder / path
        if mode_and_hash.startswith(LINK_MODE) and link.is_symlink():
            target = link.readlink()
            if not Path(os.path.normpath(link.parent / target)).is_relative_to(folder):
                outward.append(link)
                if not target.is_absolute():  # ../data means the folder beside the user's checkout
                    link.unlink()
                    link.symlink_to(os.path.normpath((snapshot.root / path).parent / target))
    for path in links:
        outward += link_into(snapshot.root / path, folder / path)
    return outward


def export(snapshot: Snapshot, folder: Path) -> None:
    """Write the snapshot out. The user's repository gets no new work tree, object or ref."""
    folder.mkdir(parents=True)
    for pinned in snapshot.repos:
        _check_out(pinned.repo, pinned.commit, folder / pinned.prefix)
    for path in snapshot.changed:
        remove(folder / path)
    for path in snapshot.changed:
        if path in snapshot.files:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(snapshot.root / path, folder / path, follow_symlinks=False)


def _check_out(repo: Repo, commit: str, folder: Path) -> None:
    """The user's repository writes the files, so its filters (LFS) and lazy fetching apply.

    The folder also gets a small repository that borrows the user's objects, for builds that ask
    git for their version.
    """
    git_folder = folder / ".git"
    folder.mkdir(parents=True, exist_ok=True)
    hashes = "sha256" if len(commit) == 64 else "sha1"
    # Refs are written as files below, whatever the user's default. Unlike the matching options,
    # these variables do no harm to a git that is too old to know them.
    formats = {"GIT_DEFAULT_HASH": hashes, "GIT_DEFAULT_REF_FORMAT": "files"}
    git(folder, "init", "-q", "--template=", env=formats)
    (git_folder / "objects/info/alternates").write_bytes(os.fsencode(repo.path("objects")) + b"\n")
    (git_folder / "HEAD").write_text(commit + "\n")
    (git_folder / "packed-refs").write_bytes(
        git(repo.root, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    )
    if (shallow := repo.path("shallow")).exists():
        shutil.copy(shallow, git_folder)
    settings = ("core.sparseCheckout", "core.splitIndex", "core.fsmonitor", "submodule.recurse")
    git(
        repo.root,
        *(word for name in settings for word in ("-c", f"{name}=false")),
        f"--work-tree={folder}",
        *("read-tree", "-u", "--reset", commit),
        env={"GIT_INDEX_FILE": str(git_folder / "index")},
    )
