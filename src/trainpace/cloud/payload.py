"""What goes to the head: what git tracks, what the user names, and what to do there.

The head's repository has every commit's place in history, but the files of a few alone. It has
none of the user's git settings, hooks or remotes, which is where tokens are kept.
"""

import inspect
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Generic, TypeVar, get_args, get_type_hints

from trainpace.cloud.event_log import PROJECT_FOLDER
from trainpace.cloud.head import HeadRequest
from trainpace.model.errors import TrainpaceError, first_few
from trainpace.model.options import Options
from trainpace.repo.git import BRANCH_VARIABLES, Repo, git
from trainpace.repo.private_files import (
    SEND_VARIABLE,
    decrypted,
    decrypted_under,
    filters,
    is_credential_file,
    is_named,
    tracked,
)
from trainpace.repo.worktree import (
    PinnedRepo,
    Snapshot,
    export,
    snapshot_commit,
    snapshot_folder,
    snapshot_working_tree,
    with_content,
)
from trainpace.suite.load import Suite
from trainpace.suite.project import Project

T = TypeVar("T")

# These options are this machine's. The store's address and the command line may hold a password.
_LOCAL_OPTIONS = {
    *("suite", "store", "folder", "output", "cache_dir", "command_line"),
    *("progress", "on", "address", "cluster", "pool"),
}
_HEADS_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    SEND_VARIABLE: "*",  # what has reached the head was chosen here, and goes on to the workers
}
_MAX_LINKED_BYTES = 4 << 30  # every node gets a copy, over this machine's connection or the head's
_MAX_LISTED = 30  # paths in one note


@dataclass(frozen=True)
class RemoteCall(Generic[T]):
    """`function(options=options, **arguments)`, to be made on a cluster's head.

    The head imports the function by name. Its arguments and its result travel as JSON, by its
    annotations. The result is a dataclass with the fields `usage` and `notes`. A generator
    has no result, and each part that it yields travels at once.
    """

    function: Callable[..., T | Iterator[T]]
    arguments: Mapping[str, object]
    options: Options
    project: Project
    suite: Suite  # the one that the head will run; empty for commands that are given outright
    # The commits whose files it needs besides the checkout's, by the argument that names each.
    commits: Mapping[str, str] = field(default_factory=dict)
    more_commits: Sequence[str] = ()  # and those that no argument names outright

    @property
    def result_type(self) -> type[T]:
        """For a generator, that of its parts."""
        returned = get_type_hints(self.function)["return"]
        yields = inspect.isgeneratorfunction(self.function)
        result_type: type[T] = get_args(returned)[0] if yields else returned
        return result_type


def linked_paths(project: Project, suite: Suite) -> dict[str, Path]:
    """The suite's `link` paths from the project's root, each with the real path to copy."""
    if not suite.link:
        return {}
    private = {project.root / path for path in decrypted_under(project.root)}
    links, size = {}, 0
    for name in suite.link:
        link, where = project.suite_file.parent / name, f"{project.suite_file}: link: {name}"
        if not link.exists():
            raise TrainpaceError(f"{where} does not exist")
        source, place = link.resolve(), link.relative_to(project.root)
        for file in (source, *source.rglob("*")):
            path = (place / file.relative_to(source)).as_posix()
            if (file in private or is_credential_file(file)) and not is_named(path):
                why = "looks like credentials"
                if file in private:
                    why = "git's filter may have decrypted"
                raise TrainpaceError(
                    f"{where} would send {file}, which {why}; "
                    f"to allow that, set {SEND_VARIABLE}={path}"
                )
            size += file.lstat().st_size
            if size > _MAX_LINKED_BYTES:
                raise TrainpaceError(
                    f"{where} is over {_MAX_LINKED_BYTES >> 30} GiB, too much to copy to every "
                    "node; fetch or mount it in the cluster file's setup_commands"
                )
        links[place.as_posix()] = source
    return links


def write_payload(
    call: RemoteCall[T], links: Sequence[str], not_code: Sequence[Path], file: Path
) -> list[str]:
    """Write the tar file, with scratch files beside it. Gives notes on what was left out."""
    project, wheels = call.project, _given_wheels(call.options)
    leave_out = [*not_code, *(wheel.resolve() for wheel in wheels.values())]
    leave_out += [project.root / link for link in links]
    if project.repo and project.repo.commit("HEAD"):
        tree, notes = _tracked_files(project.repo, leave_out, project.suite_in_root)
    else:
        tree, notes = _folder_files(project.root, leave_out, project.suite_in_root)
    copy = file.with_name(Path(PROJECT_FOLDER).name)
    export(with_content(tree), copy)
    why = "sent only as committed, since git's filter may have decrypted them"
    notes += _note(why, _encrypt_again(copy, tree), "name")
    if project.repo and tree.commit:
        commits = dict.fromkeys([*call.commits.values(), *call.more_commits])
        others = [pinned for commit in commits for pinned in _pinned_by(project.repo, commit)]
        _stop_borrowing(copy, tree, others)
    packed = {option: f"{option}/{wheel.name}" for option, wheel in wheels.items()}
    request = file.with_name("request")
    request.write_text(_request(call, copy, links, packed).to_json())
    with tarfile.open(file, "w") as payload:
        payload.add(request, request.name)
        payload.add(copy, copy.name)
        for option, wheel in wheels.items():
            payload.add(wheel.resolve(), packed[option])
    return notes


def _given_wheels(options: Options) -> dict[str, Path]:
    """By option. --base-env and --head-env name a wheel here, or a folder on the nodes."""
    wheels = {}
    for side, env in (("base", options.base_env), ("head", options.head_env)):
        if env and env.suffix == ".whl":
            wheels[f"{side}_env"] = wheel = options.folder / env.expanduser()
            if not zipfile.is_zipfile(wheel) or env.name.count("-") < 4:
                raise TrainpaceError(f"--{side}-env: {env} is missing, or is not a wheel")
        elif env and not str(env).startswith(("/", "~")):
            raise TrainpaceError(
                f"with --cluster, --{side}-env is a wheel, or the absolute path of an environment "
                f"that every node has; {env} is neither"
            )
    return wheels


def _request(
    call: RemoteCall[T], copy: Path, links: Sequence[str], wheels: Mapping[str, str]
) -> HeadRequest:
    arguments, root = dict(call.arguments), call.project.root
    for name, commit in call.commits.items():
        # Such as FETCH_HEAD, stash or @{1}, which mean nothing in the copy.
        if arguments.get(name) and Repo(copy).commit(str(arguments[name])) != commit:
            arguments[name] = commit
    here = call.options.folder.resolve()
    folder = here.relative_to(root) if here.is_relative_to(root) else Path()
    (copy / folder).mkdir(parents=True, exist_ok=True)
    sent = [option.name for option in fields(Options) if option.name not in _LOCAL_OPTIONS]
    options = {name: getattr(call.options, name) for name in sent}
    options["suite"] = os.path.relpath(call.project.suite_file, root / folder)
    # Without these, a branch's runs could enter the main line's history.
    branches = {name: os.environ[name] for name in BRANCH_VARIABLES if name in os.environ}
    return HeadRequest(
        module=call.function.__module__,
        function=call.function.__name__,
        arguments=arguments,
        options=options,
        folder=str(folder),
        environment=_HEADS_ENVIRONMENT | branches,
        links=list(links),
        wheels=wheels,
    )


def _tracked_files(
    repo: Repo, leave_out: Sequence[Path], suite: str | None
) -> tuple[Snapshot, list[str]]:
    """What to send of a repository, and a note on the rest."""
    tree = snapshot_working_tree(repo, leave_out)
    known: set[str] = set()
    clones: tuple[str, ...] = ()  # repositories that were cloned into the project, and never added
    for pinned in tree.repos:
        place = pinned.prefix.removesuffix("/")
        if pinned.prefix.startswith(clones):
            continue
        if place and place not in known and not is_named(place):
            clones += (pinned.prefix,)
        else:
            known |= {pinned.prefix + path for path in tracked(pinned.repo.root)}
    tree.repos = [pinned for pinned in tree.repos if not pinned.prefix.startswith(clones)]
    tree.files = {path: entry for path, entry in tree.files.items() if not path.startswith(clones)}
    tree.changed = [path for path in tree.changed if not path.startswith(clones)]
    untracked = _hold_back(
        tree, lambda path: path not in known and path != suite and os.path.lexists(repo.root / path)
    )
    why = "not sent, as git does not track them"
    return tree, _note(why, [*untracked, *clones], "`git add` them, or name")


def _folder_files(
    root: Path, leave_out: Sequence[Path], suite: str | None
) -> tuple[Snapshot, list[str]]:
    """What to send of a folder with no commit to go by, and a note on the rest."""
    tree = snapshot_folder(root, leave_out)
    private = _hold_back(
        tree, lambda path: path != suite and ("/." in f"/{path}" or is_credential_file(root / path))
    )
    return tree, _note("not sent, as they are hidden or look like credentials", private, "name")


def _hold_back(tree: Snapshot, is_private: Callable[[str], bool]) -> list[str]:
    """Take the private files that the user has not named out of the tree, and give their paths."""
    private = {path for path in tree.changed if is_private(path) and not is_named(path)}
    tree.changed = [path for path in tree.changed if path not in private]
    return list(private)


def _note(why: str, paths: Sequence[str], remedy: str) -> list[str]:
    """A note, if there are paths. Those nearest the root come first."""
    names = first_few(sorted(paths, key=lambda path: (path.count("/"), path)), _MAX_LISTED)
    note = f"{why}: {names}. If the job needs them, {remedy} them in {SEND_VARIABLE}"
    return [note] if paths else []


def _encrypt_again(folder: Path, tree: Snapshot) -> list[str]:
    """Put decrypted files in an export of `tree` back as they were committed. Gives their paths."""
    private = []
    for pinned in tree.repos:
        repo, copy = pinned.repo, folder / pinned.prefix
        blobs = _blobs(repo, pinned.commit)
        paths = {*blobs, *tracked(repo.root)}
        # The copy's index has the commit's attributes, which an uncommitted edit cannot lift.
        for path in sorted(decrypted(repo.root, paths) | decrypted(copy, paths, "--cached")):
            file = copy / path
            if file.is_symlink() or not file.is_file() or is_named(pinned.prefix + path):
                continue
            private.append(pinned.prefix + path)
            if path in blobs:
                file.write_bytes(git(repo.root, "cat-file", "blob", blobs[path]))
            else:
                file.unlink()
    return private


def _pinned_by(repo: Repo, commit: str) -> list[PinnedRepo]:
    """The commit and those of its submodules."""
    try:
        return snapshot_commit(repo, commit).repos
    except TrainpaceError:
        # A submodule lacks its commit. The head says so too, if a search ever comes to this one.
        return [PinnedRepo(repo, commit, "")]


def _stop_borrowing(folder: Path, tree: Snapshot, others: Sequence[PinnedRepo]) -> None:
    """Give an export of `tree`, which borrows the user's objects, those that the head needs."""
    needed = [*tree.repos, *others]
    for pinned in tree.repos:
        repo, copy = pinned.repo, folder / pinned.prefix
        commits = sorted({other.commit for other in needed if other.repo == repo})
        tips = _copy_refs(repo, copy)
        (copy / ".git/objects/info/alternates").unlink()
        _copy_objects(repo, tips, commits, copy)
        _replace_filtered(repo, commits, copy, tree, pinned.prefix)


def _copy_refs(repo: Repo, copy: Path) -> list[bytes]:
    """Gives the objects that they name."""
    kinds = ("refs/heads", "refs/remotes", "refs/tags")
    refs = git(repo.root, "for-each-ref", "--format=%(objectname) %(refname)", *kinds)
    lines = [line for line in refs.splitlines(keepends=True) if not line.endswith(b"/HEAD\n")]
    (copy / ".git/packed-refs").write_bytes(b"".join(lines))
    if branch := repo.ask("symbolic-ref", "-q", "HEAD"):
        git(copy, "symbolic-ref", "HEAD", branch)
    if main_branches := repo.main_branches():
        default = f"refs/remotes/origin/{main_branches[0].removeprefix('origin/')}"
        git(copy, "symbolic-ref", "refs/remotes/origin/HEAD", default)
    return [line.split()[0] for line in lines]


def _copy_objects(repo: Repo, tips: list[bytes], commits: list[str], copy: Path) -> None:
    """All commits that lead to the tips or to `commits`, and the files of `commits` alone."""
    starts = b"\n".join([*tips, *map(str.encode, commits)])
    history = git(repo.root, "rev-list", "--stdin", data=starts).split()
    chosen = "\n".join(commits).encode()
    listing = git(repo.root, "rev-list", "--objects", "--no-walk", "--stdin", data=chosen)
    files = [line.partition(b" ")[0] for line in listing.split(b"\n")[:-1]]
    names = b"".join(name + b"\n" for name in dict.fromkeys([*tips, *history, *files]))
    pack = ".git/objects/pack/pack-sent.pack"
    # A pack is written beside the repository's own and then moved, unless it is to standard output.
    with (copy / pack).open("wb") as file:
        git(repo.root, "pack-objects", "-q", "--stdout", data=names, output=file)
    git(copy, "index-pack", pack)


def _replace_filtered(
    repo: Repo, commits: list[str], copy: Path, tree: Snapshot, prefix: str
) -> None:
    """Files under a filter, such as LFS, go as their content: the head has no filter."""
    replaced = set()
    for commit in commits:
        blobs = _blobs(repo, commit)
        filtered = filters(repo.root, blobs)
        private = {path for path in decrypted(repo.root, filtered) if not is_named(prefix + path)}
        for path in filtered.keys() - private:
            if (blob := blobs[path]) not in replaced:
                replaced.add(blob)
                content = git(repo.root, "cat-file", "--filters", f"--path={path}", blob)
                replacement = Repo(copy).text("hash-object", "-w", "--stdin", data=content)
                if replacement != blob:
                    git(copy, "update-ref", f"refs/replace/{blob}", replacement)
            if prefix + path in tree.files and prefix + path not in tree.changed:
                git(copy, "update-index", "--assume-unchanged", "--", path)


def _blobs(repo: Repo, commit: str) -> dict[str, str]:
    """The commit's files, each with the hash of its content."""
    entries = repo.tree(commit, "-r")
    return {path: entry.hash for path, entry in entries.items() if entry.kind == "blob"}
