"""Gets a side's files onto the nodes of a lease, once, and says where they are on each."""

import base64
import contextlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainpace.cluster.connection import Agents, Message
from trainpace.cluster.mirror import FILE, FOLDER, LINK, Entries
from trainpace.execute import host
from trainpace.execute.environment import site_environment
from trainpace.execute.job import Job
from trainpace.model.errors import TrainpaceError
from trainpace.repo.files import is_environment
from trainpace.repo.git import Repo
from trainpace.repo.private_files import decrypted_under, is_credential_file, is_named
from trainpace.repo.venv import is_ours

# More than either of these is a data set, which belongs on a shared disk.
MOST_ENTRIES = 200_000
MOST_BYTES = 4 << 30
_BATCH_BYTES = 2 << 20  # in one request
_MOST_MODULES = 2000  # that are looked for, which keeps the command line within its limit

_NEVER_SENT = ("__pycache__", ".trainpace")
_NEVER_MISSED = re.compile(r"(?:^|/)\.(?:git|\w+_cache|DS_Store)$")
_FIND_MODULES = """
import importlib.util, json, sys
origins = {}
for name in sys.argv[1:]:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    origins[name] = spec and (spec.origin or "")
print(json.dumps([origins, sys.path]))
"""


@dataclass(frozen=True)
class Delivered:
    """A side's files, once they are on the nodes."""

    sites: list[Message]  # its `RunEnvironment` on each node, with the folders to import from
    mirror: str  # the agents' name for their copy
    absent: tuple[str, ...]  # paths that were not sent, and that some node cannot see


class FileSync:
    """Gives every node of a lease its own copy of each side.

    It does so even on a shared disk, since cases that run side by side would otherwise see each
    other's files, and lose them when another's launch is undone.
    """

    def __init__(self, agents: Agents, logs: Path) -> None:
        self._agents, self._nodes = agents, range(agents.count)
        self._left_out = (logs, logs.parent / "cache")
        self._names = (f"copy{number}" for number in itertools.count())
        self._delivered: dict[tuple[Path | None, ...], Delivered] = {}

    def deliver(self, job: Job) -> Delivered:
        key = job.site.folder, job.site.venv, job.site.layer
        if key not in self._delivered:
            self._delivered[key] = self._deliver(job)
        return self._delivered[key]

    def _deliver(self, job: Job) -> Delivered:
        site = job.site
        folder = site.folder if site.root else site.folder.resolve()
        root, ignored = (site.root, set()) if site.root else checkout_of(folder)
        entries = entries_of(root, ignored, self._left_out)
        imports, unknown_packages = _import_homes(job, root, entries)
        name, copies, absent = self._send(root, entries)
        venvs = [site.venv] * len(self._nodes)
        if site.venv and is_ours(site.venv):
            venvs = [*self._send(site.venv, entries_of(site.venv), is_venv=True)[1]]
        layers = [site.layer] * len(self._nodes)
        if site.layer:  # its certificates are the packages' own, so none is held back
            layers = [*self._send(site.layer, dict(_walk(site.layer, "", (), ())))[1]]

        def site_in(copy: Path, venv: Path | None, layer: Path | None) -> Message:
            def moved(path: Path) -> str:
                return str(copy / path.relative_to(root))

            packages = {**unknown_packages, **site.packages}
            return {
                "folder": moved(folder),
                "venv": venv and str(venv),
                "layer": layer and str(layer),
                "root": str(copy),
                "foreign": list(map(str, [*site.foreign, root])) if site.root else [],
                "packages": {package: moved(home) for package, home in packages.items()},
                "imports": list(map(moved, imports)),
            }

        missed = [path for path in absent if not _NEVER_MISSED.search(path)]
        missed.sort(key=lambda path: path.startswith("."))
        return Delivered(list(map(site_in, copies, venvs, layers)), name, tuple(missed))

    def _send(
        self, origin: Path, entries: Entries, is_venv: bool = False
    ) -> tuple[str, list[Path], list[str]]:
        """Gives the copy's name, where it is on each node, and what some node cannot see."""
        name, ask = next(self._names), self._agents.ask
        replies = ask("offer", self._nodes, name=name, origin=str(origin), entries=entries)
        sizes = {path: entries[path][1] for reply in replies for path in reply["wanted"]}
        if sum(sizes.values()) > MOST_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise TrainpaceError(
                f"{origin} is over {MOST_BYTES >> 30} GiB, too much to send to nodes, the largest "
                f"file being {largest}; keep data on a disk that they share, and have git ignore it"
            )
        lacking = [node for node, reply in enumerate(replies) if reply["wanted"]]
        for pieces in _batches(origin, sorted(sizes)):
            ask("receive", lacking, name=name, pieces=pieces)
        ask("complete", self._nodes, name=name, is_venv=is_venv)
        absent = sorted({path for reply in replies for path in reply["absent"]})
        return name, [Path(reply["path"]) for reply in replies], absent


def _batches(origin: Path, paths: list[str]) -> Iterator[list[tuple[str, int, str]]]:
    """The files' content, in pieces that each have their path and offset."""
    pieces: list[tuple[str, int, str]] = []
    size = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError), (origin / path).open("rb") as file:
            while data := file.read(_BATCH_BYTES):
                pieces.append((path, file.tell() - len(data), base64.b64encode(data).decode()))
                size += len(data)
                if size >= _BATCH_BYTES:
                    yield pieces
                    pieces, size = [], 0
    if pieces:
        yield pieces


def checkout_of(folder: Path) -> tuple[Path, set[str]]:
    """For a job that runs in place: the folder to send, and the paths in it that git ignores."""
    top = Repo(folder).ask("rev-parse", "--show-toplevel")
    if not top or not folder.is_relative_to(top) or Repo(folder).ask("check-ignore", "."):
        return folder, set()
    listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    ignored = Repo(Path(top)).ask(*listing) or ""
    return Path(top), {path.rstrip("/") for path in ignored.split("\0")} | {".git"}


def entries_of(
    root: Path, linked: Collection[str] = (), left_out: Collection[Path] = ()
) -> Entries:
    """What to offer of a folder.

    `linked` paths, environments and secrets are not sent. They become links, which work only where
    the node can see them.
    """
    entries: Entries = {}
    is_secret = _secret_test(root)
    for path, entry in _walk(root, "", linked, left_out):
        entries[path] = [LINK, str(root / path)] if entry[0] == FILE and is_secret(path) else entry
        if len(entries) > MOST_ENTRIES:
            raise TrainpaceError(
                f"{root} holds over {MOST_ENTRIES:,} files, too many to send to nodes; "
                "keep data elsewhere, or have git ignore it"
            )
    return entries


def _walk(
    root: Path, prefix: str, linked: Collection[str], left_out: Collection[Path]
) -> Iterator[tuple[str, list[object]]]:
    for file in sorted((root / prefix).iterdir()):
        path = prefix + file.name
        if file.name in _NEVER_SENT or file in left_out:
            continue
        try:
            status = file.lstat()
        except FileNotFoundError:  # a checkout is in use meanwhile
            continue
        if stat.S_ISLNK(status.st_mode):
            target = Path(os.path.normpath(file.parent / file.readlink()))
            yield path, [LINK, str(file.readlink() if target.is_relative_to(root) else target)]
        elif path in linked or not os.access(file, os.R_OK) or is_environment(file):
            yield path, [LINK, str(file)]
        elif stat.S_ISDIR(status.st_mode):
            yield path, [FOLDER]
            yield from _walk(root, f"{path}/", linked, left_out)
        elif stat.S_ISREG(status.st_mode):
            yield path, [FILE, status.st_size, status.st_mtime_ns, stat.S_IMODE(status.st_mode)]


def _secret_test(root: Path) -> Callable[[str], bool]:
    """For files that git's filter decrypted, and for untracked ones that look like credentials."""
    if is_environment(root):  # its certificates are the packages' own
        return lambda _: False
    decrypted = decrypted_under(root)
    tracked = set((Repo(root).ask("ls-files", "-z", "--recurse-submodules") or "").split("\0"))

    def is_secret(path: str) -> bool:
        is_suspect = path in decrypted or (path not in tracked and is_credential_file(root / path))
        return is_suspect and not is_named(path)

    return is_secret


def _import_homes(job: Job, root: Path, entries: Entries) -> tuple[list[Path], dict[str, Path]]:
    """Folders of the tree that the job's Python imports from here, which a node's may not know.

    Also the tree's packages that it does not find at all, of which a node may have an old copy.
    """
    packages = [Path(path).parent for path in entries if path.endswith("/__init__.py")]
    packages = [package for package in packages if f"{package.parent}/__init__.py" not in entries]
    scripts = [Path(path[:-3]) for path in entries if path.endswith(".py") and "/" not in path]
    modules = [
        module
        for module in (*packages, *scripts)
        if module.name.isidentifier() and len(module.parts) <= 4
    ][:_MOST_MODULES]
    env = site_environment(job.site, job.case.env)
    python = host.python_of(job.case.command, job.site.folder, env) or "python"
    names = {module.name for module in modules}
    reply = host.ask_python(python, env, _FIND_MODULES, *names)
    origins: dict[str, str | None] = reply[0] if reply else {}
    files = [Path(origin) for origin in origins.values() if origin]
    homes = [
        *map(Path, reply[1] if reply else ()),
        *(file.parents[file.name == "__init__.py"] for file in files if file.is_absolute()),
    ]
    sent = {root, *(root / path for path, entry in entries.items() if entry[0] == FOLDER)}
    usual = {base / inner for base in (root, job.site.folder) for inner in ("", "src", "python")}
    unknown = {
        module.name: root / module.parent
        for module in modules
        if origins.get(module.name) is None and module in packages and root / module.parent in usual
    }
    return [home for home in dict.fromkeys(homes) if home in sent], unknown
