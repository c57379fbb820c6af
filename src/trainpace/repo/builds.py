"""Runs `setup` once for each content and set of conditions, and keeps the result in a cache."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import ClassVar, Protocol
from weakref import WeakKeyDictionary

from trainpace.model.case import Command
from trainpace.model.errors import TrainpaceError, first_few
from trainpace.model.machine import RunEnvironment
from trainpace.model.units import convert, parse_quantity
from trainpace.repo import conditions, venv
from trainpace.repo.conditions import digest, fingerprint
from trainpace.repo.files import FolderState, differing, folder_state, remove, replacing
from trainpace.repo.worktree import BuildProducts, Snapshot, lay_out

_DEFAULT_SIZE = "20 GiB"  # of all builds together; TRAINPACE_CACHE_SIZE sets another
RECORD = "build.json"  # a build without it is not complete

_PREFIX = "trainpace-"
_OWN_NAME = re.compile(rf"{_PREFIX}(?:[0-9a-f]{{16}}-)?[0-9a-f]{{12}}")
_IGNORED = f"/.gitignore\n/{_PREFIX}*\n"
# The names of unprefixed builds and scratch folders, with those of all that they could hold.
_UNPREFIXED_BUILD = (r"[0-9a-f]{16}", r"tree|env|setup\.log|build\.json|build\.new")
_UNPREFIXED_SCRATCH = (r"[0-9a-f]{12}", r"[0-9a-f]{6}")


class BuildRunner(Protocol):
    """What runs a build, and tells the user of it."""

    def run(self, command: Command, site: RunEnvironment, log: Path) -> int:
        """Gives the exit code."""

    def say(self, text: str) -> None: ...

    def explaining_full_disk(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        """Names a full disk as the cause of an error inside."""


@dataclass(frozen=True)
class BuildRecipe:
    """The suite's `setup` and what it reads. Paths are relative to the repository's root."""

    command: Command
    folder: str = "."
    inputs: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    suite_file: str = ""  # editing a benchmark is no reason to build again


@dataclass(frozen=True)
class BuildRecord:
    """What is kept beside a build. It holds no command and no variable's value."""

    made_in: str  # CI may restore the cache at another path
    batch: str  # the same for all that one command built
    conditions: str  # the digest of them all
    # One byte of each one's digest: enough to name what changed, too little to guess a value from.
    hints: dict[str, str]
    linked: dict[str, str]  # fingerprints of what setup reached through links, by path
    products: list[str]  # what it made or changed in the tree
    absorbed: dict[str, str]  # the project's files that it holds a copy of, as they were


@dataclass(frozen=True)
class Build:
    """A finished build in the cache. Launches run in copies of it."""

    folder: Path
    record: BuildRecord
    reused: bool
    state: FolderState  # of the folder, as this command found it
    note: str | None = None

    @property
    def products(self) -> BuildProducts:
        made_in = Path(self.record.made_in)
        return BuildProducts(self.folder / "tree", self.record.products, made_in / "tree")

    def altered(self) -> list[str]:
        """The files that were changed all the same, through a path that setup wrote down."""
        paths = differing(self.state, folder_state(self.folder))
        return [path for path in paths if path != RECORD]

    def drifted_from(self, other: "Build") -> list[str]:
        """The packages whose releases may differ only because the two were built days apart."""
        if self.record.batch == other.record.batch:
            return []
        ours, theirs = (
            conditions.downloaded(venv.site_folder(build.folder / "env")) for build in (self, other)
        )
        return sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name])


class SetupFailed(Exception):
    """`setup` ended with an error. `tail` is the end of its log."""

    def __init__(self, exit_code: int, log: Path) -> None:
        super().__init__(f"setup failed with exit code {exit_code}; its log is {log}")
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - 4000, 0))
            self.tail = tuple(file.read().decode(errors="replace").splitlines()[-15:])


class Builder:
    """Finds or makes the builds of one command, and holds them until `stack` closes."""

    # A command has a builder for each suite that it measures by.
    _batches: ClassVar[WeakKeyDictionary[contextlib.ExitStack, str]] = WeakKeyDictionary()

    def __init__(
        self,
        cache: "BuildCache",
        caller: venv.Interpreter,
        machine_conditions: Mapping[str, str],
        stack: contextlib.ExitStack,
    ) -> None:
        self._cache, self._caller, self._stack = cache, caller, stack
        self._machine_conditions = machine_conditions
        self._batch = self._batches.setdefault(stack, uuid.uuid4().hex)

    def build(
        self, snapshot: Snapshot, recipe: BuildRecipe, runner: BuildRunner, afresh: bool = False
    ) -> Build:
        """With `afresh`, no build of an earlier command will do."""
        everything = [path for path in snapshot.files if path != recipe.suite_file]
        inputs = snapshot.matching(recipe.inputs) if recipe.inputs else everything
        if not inputs and recipe.inputs:
            raise TrainpaceError(f"setup_inputs matches no file: {', '.join(recipe.inputs)}")
        build = self._obtain(snapshot, recipe, inputs, runner, afresh)
        absorbed = build.record.absorbed
        stale = [path for path, was in absorbed.items() if snapshot.files.get(path) != was]
        if stale and recipe.inputs:
            # Sharing this build would run another revision's copy of these files.
            build = self._obtain(snapshot, recipe, everything, runner, afresh)
            note = f"setup installs {stale[0]}, not in setup_inputs, so each side was built"
            build = replace(build, note=note)
        return build

    def made(self, build: Build) -> bool:
        """Whether it was built by this command."""
        return build.record.batch == self._batch

    def _obtain(
        self,
        snapshot: Snapshot,
        recipe: BuildRecipe,
        inputs: list[str],
        runner: BuildRunner,
        afresh: bool,
    ) -> Build:
        key = digest([snapshot.digest(inputs), recipe.command, recipe.folder, recipe.links])[:16]
        current = {
            **self._machine_conditions,
            **conditions.of_command(recipe.command, snapshot.root),
        }
        with self._cache.making(key):
            if build := self._find_cached(key, current, snapshot.root, runner, afresh):
                return build
            entry = self._cache.name_build(key)
            self._stack.enter_context(self._cache.using(entry))
            try:
                with runner.explaining_full_disk(entry):
                    record = self._make(entry, snapshot, recipe, current, runner)
            except BaseException:
                remove(entry / "tree")
                remove(entry / "env")
                raise
        self._cache.trim()
        return self._guarded(entry, record, reused=False)

    def _find_cached(
        self, key: str, current: Mapping[str, str], root: Path, runner: BuildRunner, afresh: bool
    ) -> Build | None:
        """One that was made under the `current` conditions. Broken ones are removed on the way."""
        changes: list[list[str]] = []
        for entry in self._cache.builds(key):
            with contextlib.ExitStack() as holding:
                holding.enter_context(self._cache.using(entry))
                record = _read_record(entry)
                if record and (record.batch == self._batch or not afresh):
                    changes.append(_differences(record, current, root))
                    if not changes[-1]:
                        self._stack.push(holding.pop_all())
                        os.utime(entry)  # which marks it as just used
                        return self._guarded(entry, record, reused=True)
            if record is None:
                self._cache.discard(entry)
        if changes:
            runner.say(f"building again, as {first_few(changes[0])} changed")
        return None

    def _guarded(self, entry: Path, record: BuildRecord, reused: bool) -> Build:
        """A build that this command's launches manage to write to is never used again."""
        build = Build(entry, record, reused, folder_state(entry))

        def forget_if_changed() -> None:
            with contextlib.suppress(FileNotFoundError):
                if folder_state(entry) != build.state:
                    (entry / RECORD).unlink()

        self._stack.callback(forget_if_changed)
        return build

    def _make(
        self,
        entry: Path,
        snapshot: Snapshot,
        recipe: BuildRecipe,
        current: Mapping[str, str],
        runner: BuildRunner,
    ) -> BuildRecord:
        tree, env, log = entry / "tree", entry / "env", entry / "setup.log"
        links = lay_out(snapshot, tree, recipe.links)
        venv.create(env, self._caller, with_pip=True)
        before = folder_state(tree)
        site = RunEnvironment(tree / recipe.folder, env, tree, (snapshot.root,))
        watched = [
            (os.path.relpath(link.readlink(), snapshot.root), _watch(link)) for link in links
        ]
        if exit_code := runner.run(recipe.command, site, log):
            raise SetupFailed(exit_code, log)
        followed = [path for path, was_followed in watched if was_followed()]
        products = differing(folder_state(tree), before)
        absorbed = {*products, *_installed_copies(snapshot, venv.site_folder(env))}
        record = BuildRecord(
            str(entry),
            self._batch,
            digest(current),
            _hints(current),
            {path: fingerprint([snapshot.root / path]) for path in followed},
            products,
            {path: snapshot.files[path] for path in absorbed if path in snapshot.files},
        )
        with replacing(entry / RECORD) as file:
            file.write(json.dumps(asdict(record)).encode())
        return record


def _read_record(entry: Path) -> BuildRecord | None:
    """None for a build that failed, was cut short or has lost its Python."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if (entry / "env/bin/python").exists():
            return BuildRecord(**json.loads((entry / RECORD).read_text()))
    return None


def _hints(current: Mapping[str, str]) -> dict[str, str]:
    return {name: digest(value)[:2] for name, value in current.items()}


def _differences(record: BuildRecord, current: Mapping[str, str], root: Path) -> list[str]:
    if record.conditions != digest(current):
        names = {name for name, _ in record.hints.items() ^ _hints(current).items()}
        return sorted(names) or ["the environment"]
    return [path for path, was in record.linked.items() if fingerprint([root / path]) != was]


def _watch(link: Path) -> Callable[[], bool]:
    """Gives a test of whether the link may have been followed since, by its time of access.

    So a data set that only the benchmarks read or write is no part of a build. On a file system
    that keeps no such times, every link counts as followed.
    """
    os.utime(link, ns=(0, link.lstat().st_mtime_ns), follow_symlinks=False)

    def was_followed() -> bool:
        if not link.is_symlink() or link.lstat().st_atime_ns:
            return True
        link.exists()  # follows it, which must show
        return not link.lstat().st_atime_ns

    return was_followed


def _installed_copies(snapshot: Snapshot, site: Path) -> Iterator[str]:
    """The project's files that `pip install .` copied: src/pkg/a.py as pkg/a.py."""
    installed = folder_state(site)
    for path in snapshot.files:
        parts = path.split("/")
        if any("/".join(parts[start:]) in installed for start in range(len(parts))):
            yield path


class BuildCache:
    """The folder that holds builds and work trees, shared safely between processes.

    The folder may hold the user's files too. Each folder of trainpace's has a name that is never
    used twice, and is recorded by the file NAME.use beside it, which is made first and removed
    last. Whoever uses the folder holds a shared lock on that file. No other folder is counted or
    removed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._builds, self._work = self.folder / "builds", self.folder / "work"
        self._max_bytes = _size_limit()
        self._held: list[Path] = []  # where locks belong to a process, its own never stop it
        for parent in (self._builds, self._work):
            parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError), (parent / ".gitignore").open("x") as file:
                file.write(_IGNORED)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for one command's work trees. Those of a killed command are removed here."""
        for stale in _recorded(self._work):
            self.discard(stale)
        folder = self._work / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
        try:
            with self.using(folder):
                folder.mkdir()
                yield folder
        finally:
            self.discard(folder)

    def builds(self, key: str) -> list[Path]:
        """Those made under this key, the one that was used last coming first."""
        return _last_used_first(_recorded(self._builds, f"{_PREFIX}{key}-"))

    def name_build(self, key: str) -> Path:
        """`key` is 16 hexadecimal digits."""
        return self._builds / f"{_PREFIX}{key}-{uuid.uuid4().hex[:12]}"

    @contextlib.contextmanager
    def making(self, key: str) -> Iterator[None]:
        """One process at a time looks for a build under this key, and makes it if it must."""
        lock = self._builds / f"{_PREFIX}{key}.make"
        with _locked(lock, exclusive=True):
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)

    @contextlib.contextmanager
    def using(self, entry: Path) -> Iterator[None]:
        with _locked(entry.with_suffix(".use"), exclusive=False):
            self._held.append(entry)
            try:
                yield
            finally:
                self._held.remove(entry)

    def trim(self) -> None:
        """Drop the builds used longest ago until the rest fit. One that is in use stays."""
        sizes = {entry: _size(entry) for entry in _last_used_first(_recorded(self._builds))}
        excess = sum(sizes.values()) - self._max_bytes
        for entry in reversed(sizes):
            if excess > 0 and self.discard(entry):
                excess -= sizes[entry]

    def discard(self, entry: Path) -> bool:
        """Remove a folder of trainpace's, unless it is in use or is another user's."""
        if entry in self._held:
            return False
        try:
            with _locked(entry.with_suffix(".use"), exclusive=True, wait=False):
                # Without its record, an entry that is only half removed is never taken for built.
                (entry / RECORD).unlink(missing_ok=True)
                remove(entry)
                if not entry.exists():
                    entry.with_suffix(".make").unlink(missing_ok=True)
                    entry.with_suffix(".use").unlink()
        except (BlockingIOError, PermissionError):
            return False
        return True


@contextlib.contextmanager
def _locked(path: Path, exclusive: bool, wait: bool = True) -> Iterator[None]:
    """The kernel drops a lock when its holder dies, however it dies."""
    import fcntl  # which Windows lacks, where the commands that only read files still work

    mode = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB)
    while True:
        # On NFS a shared lock needs a file that is open for reading, and an exclusive one a file
        # that is open for writing: flock(2), "NFS details".
        with path.open("a+") as file:
            try:
                fcntl.flock(file, mode)
            except BlockingIOError:
                raise
            except OSError as error:
                raise TrainpaceError(
                    f"cannot lock {path}: {error.strerror}; "
                    "give --cache-dir a folder on a file system that has locks"
                ) from None
            if _still_named(path, file.fileno()):  # the holder before may have removed it
                yield
                return


def _still_named(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _recorded(parent: Path, start: str = "") -> list[Path]:
    """trainpace's own folders there. Another process may remove one at any moment."""
    entries = (record.with_suffix("") for record in parent.glob(f"{start}*.use"))
    return [entry for entry in entries if _OWN_NAME.fullmatch(entry.name) or _is_unprefixed(entry)]


def _is_unprefixed(entry: Path) -> bool:
    """Whether this is surely a folder from before names had their prefix.

    Those releases left a .use file beside the user's folders too, but a .make only beside a build.
    """
    is_build = entry.parent.name == "builds"
    name, content = _UNPREFIXED_BUILD if is_build else _UNPREFIXED_SCRATCH
    locks = [entry.with_suffix(end) for end in ((".use", ".make") if is_build else (".use",))]
    try:
        return (
            re.fullmatch(name, entry.name) is not None
            and not entry.is_symlink()
            and all(lock.stat().st_size == 0 for lock in locks)
            and all(re.fullmatch(content, path.name) for path in entry.iterdir())
        )
    except OSError:
        return False


def _last_used_first(entries: list[Path]) -> list[Path]:
    used = dict.fromkeys(entries, 0)
    for entry in entries:
        with contextlib.suppress(OSError):
            used[entry] = entry.stat().st_mtime_ns
    return sorted(entries, key=used.__getitem__, reverse=True)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(OSError):  # another process may be building here
                total += (Path(parent) / name).lstat().st_size
    return total


def _size_limit() -> float:
    text = os.environ.get("TRAINPACE_CACHE_SIZE") or _DEFAULT_SIZE
    with contextlib.suppress(TrainpaceError):
        size = parse_quantity(text)
        if size.value >= 0:
            return convert(size.value, size.unit, "B")
    raise TrainpaceError(
        f"TRAINPACE_CACHE_SIZE must be a size like '{_DEFAULT_SIZE}', not '{text}'"
    )
