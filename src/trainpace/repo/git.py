"""Runs git, and answers questions about a repository's commits, their order and its branches."""

import bisect
import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from trainpace.model.errors import TrainpaceError
from trainpace.model.run import Ints

OLDEST_GIT = (2, 20)  # Debian 10's, and the oldest that trainpace was tried with
LINK_MODE = "120000"  # git's mode for a symbolic link

_PULL_REQUEST_TARGET = ("GITHUB_BASE_REF", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
_MAIN_BRANCH = "TRAINPACE_MAIN_BRANCH"
_DEFAULT_BRANCH = "CI_DEFAULT_BRANCH"  # GitLab CI's
# The variables that decide whether a commit is on the main line.
BRANCH_VARIABLES = (*_PULL_REQUEST_TARGET, _MAIN_BRANCH, _DEFAULT_BRANCH)
_USUAL_MAIN_BRANCHES = ("main", "master", "trunk", "develop")

# A git hook has these set, and they would point git at the hook's repository.
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
# The second wording is that of the first releases with the check, such as 2.35.2.
_UNTRUSTED = re.compile(r"(?:dubious ownership in repository at |unsafe repository \()'(.*)'")
_DEEPEN = "git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'"


class GitError(TrainpaceError):
    """Git failed, or is not installed. `reason` is git's own part of the message."""

    def __init__(self, reason: str, folder: Path | None = None) -> None:
        super().__init__(f"git failed in {folder}: {reason}" if folder else reason)
        self.reason = reason


def git(
    folder: Path,
    *arguments: str,
    data: bytes = b"",
    env: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
) -> bytes:
    """What git prints when given `data`, unless that goes to the file `output`."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            env={**inherited, "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C", **(env or {})},
            input=data,
            stdout=output or subprocess.PIPE,
            stderr=subprocess.PIPE,
            check=False,
        )
    except FileNotFoundError:
        raise GitError("git is not installed") from None
    if not done.returncode:
        return done.stdout or b""
    reason = os.fsdecode(done.stderr).strip()
    if refusal := _UNTRUSTED.search(reason):
        # Not a GitError, which callers may take for the answer "no".
        raise TrainpaceError(
            f"git will not read {refusal[1]}, which belongs to another user. If you trust it, as "
            "with a CI job's own checkout in a container, first run: "
            f"git config --global --add safe.directory {shlex.quote(refusal[1])}"
        )
    raise GitError(reason, folder)


def split_fields(output: bytes) -> list[str]:
    """The fields that git prints with -z."""
    return os.fsdecode(output).split("\0")[:-1]


def git_version() -> tuple[int, ...] | None:
    """The major and minor number of the git on PATH, if there is one."""
    program = shutil.which("git")
    return _version_of(program) if program else None


@functools.cache
def _version_of(program: str) -> tuple[int, ...]:
    """Not through `git`, since the oldest releases lack -C."""
    done = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    return tuple(int(number) for number in re.findall(r"\d+", done.stdout)[:2])


class TreeEntry(NamedTuple):
    """A line of `git ls-tree`, without its path."""

    mode: str
    kind: str  # blob, tree, or commit for a submodule
    hash: str
    size: str = ""  # with --long


@dataclass(frozen=True)
class Repo:
    """A git repository. Its methods only read."""

    root: Path

    @staticmethod
    def find(folder: Path) -> "Repo | None":
        in_repository = any((parent / ".git").exists() for parent in (folder, *folder.parents))
        # An option that an old git does not know would be taken for the answer "no".
        if in_repository and (version := git_version()) and version < OLDEST_GIT:
            have, need = (".".join(map(str, numbers)) for numbers in (version, OLDEST_GIT))
            raise TrainpaceError(f"trainpace needs git {need} or later, and PATH has git {have}")
        root = Repo(folder).ask("rev-parse", "--show-toplevel")
        return Repo(Path(root)) if root else None

    def text(self, *arguments: str, data: bytes = b"") -> str:
        """What git prints, without the final newline."""
        return os.fsdecode(git(self.root, *arguments, data=data)).removesuffix("\n")

    def ask(self, *arguments: str) -> str | None:
        """As `text`, but None if git fails."""
        try:
            return self.text(*arguments)
        except GitError:
            return None

    def path(self, name: str) -> Path:
        """Where a file of the git folder is, in a linked work tree or a submodule too."""
        return self.root / (self.ask("rev-parse", "--git-path", name) or name)

    def tree(self, name: str, *options: str) -> dict[str, TreeEntry]:
        """What a commit or tree holds, by path. `options` are those of `git ls-tree`."""
        lines = split_fields(git(self.root, "ls-tree", "-z", "--full-tree", *options, name))
        pairs = (line.split("\t", 1) for line in lines)
        return {path: TreeEntry(*columns.split()) for columns, path in pairs}

    def read(self, commit: str, path: str) -> bytes | None:
        if self.ask("cat-file", "-t", f"{commit}:{path}") != "blob":
            return None
        return git(self.root, "cat-file", "blob", f"{commit}:{path}")

    def commit(self, revision: str) -> str | None:
        if revision.startswith("-"):  # git would read it as an option
            return None
        return self.ask("rev-parse", "-q", "--verify", f"{revision}^{{commit}}")

    def resolve(self, revision: str) -> str:
        """As `commit`, but a revision that is not there is an error."""
        if commit := self.commit(revision):
            return commit
        if self.commit("HEAD") is None:
            raise TrainpaceError(f"{self.root} has no commits yet")
        remote = f"origin/{revision}"
        hint = f"; try {remote}" if self.commit(remote) else self.shallow_hint()
        raise TrainpaceError(f"'{revision}' is not a revision in {self.root}{hint}")

    def shallow_hint(self) -> str:
        """A sentence to add to an error if the clone is shallow, or else ""."""
        return f". This clone is shallow; deepen it with: {_DEEPEN}" if self._is_shallow() else ""

    def subject(self, commit: str) -> str:
        return self.ask("log", "-1", "--no-show-signature", "--format=%s", commit, "--") or ""

    def parents(self, commit: str) -> list[str]:
        return self.text("rev-list", "--parents", "-1", commit, "--").split()[1:]

    def first_parents_between(self, older: str, newer: str) -> list[str]:
        """The first parents of `newer` that `older` lacks, oldest first, and `newer` itself."""
        flags = ("--first-parent", "--reverse")
        return self.text("rev-list", *flags, newer, f"^{older}", "--").split()

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", older, newer) is not None

    def common_ancestor(self, first: str, second: str) -> str | None:
        return self.ask("merge-base", first, second)

    def main_branches(self) -> list[str]:
        """The branch that changes are merged into: the remote's copy first, then the local one."""
        target = _pull_request_target()
        # A branch that is named outright is never replaced by a guess.
        if named := os.environ.get(_MAIN_BRANCH):
            names: list[str | None] = [named]
        elif named := os.environ.get(_DEFAULT_BRANCH):
            names = [target, named]
        else:
            names = [target, self._remote_default_branch(), *_USUAL_MAIN_BRANCHES]
        for name in filter(None, names):
            if branches := [ref for ref in (f"origin/{name}", name) if self.commit(ref)]:
                return branches
        return []

    def merge_base(self) -> tuple[str, str]:
        """Where the checkout left the main branch, and that branch's name."""
        head = self.resolve("HEAD")
        branches = self.main_branches()
        if self.ask("symbolic-ref", "-q", "--short", "HEAD") in branches:
            branches = branches[:1]
        bases = [(base, name) for name in branches if (base := self.common_ancestor(name, head))]
        if not bases:
            problem = "no main branch was found"
            if branches:
                problem = f"HEAD shares no commit with {branches[0]}"
            raise TrainpaceError(
                f"{problem}; name the base: trainpace compare BASE{self.shallow_hint()}"
            )
        remote, local = bases[0], bases[-1]
        if local[0] == head and remote[0] != head:  # the local one would leave nothing to compare
            return remote
        return local if self.is_ancestor(remote[0], local[0]) else remote

    def why_off_main_line(self, commit: str) -> str | None:
        if _pull_request_target():
            return "this is a pull request"
        if branches := self.main_branches():
            if any(self.is_ancestor(commit, branch) for branch in branches):
                return None
            return f"this commit is not on the main branch, {branches[-1]}, as in a pull request"
        if named := os.environ.get(_MAIN_BRANCH) or os.environ.get(_DEFAULT_BRANCH):
            return (
                f"this clone lacks the main branch, {named}, so the commit is not known to be on it"
            )
        if self._has_one_branch():
            return None
        return (
            "no main branch was found, so this commit is not known to be on it; "
            f"name the main branch with {_MAIN_BRANCH}=NAME"
        )

    def _remote_default_branch(self) -> str | None:
        # A clone of a local repository takes whatever branch was checked out for the default.
        if (self.ask("remote", "get-url", "origin") or "").startswith(("/", ".", "file:")):
            return None
        default = self.ask("symbolic-ref", "-q", "--short", "refs/remotes/origin/HEAD")
        return default and default.removeprefix("origin/")

    def _has_one_branch(self) -> bool:
        """False for a clone of part of a repository, which cannot tell."""
        refspecs = (self.ask("config", "--get-regexp", r"^remote\..*\.fetch$") or "").splitlines()
        if self._is_shallow() or not all("*" in refspec for refspec in refspecs):
            return False
        local = self.ask("for-each-ref", "--format=%(refname:strip=2)", "refs/heads") or ""
        remote = self.ask("for-each-ref", "--format=%(refname:strip=3)", "refs/remotes") or ""
        if remote and not refspecs:  # a copy of a clone, as on a cluster's head
            return False
        return len({*local.split(), *remote.split()} - {"HEAD"}) == 1

    def _is_shallow(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") == "true"


def _pull_request_target() -> str | None:
    return next(filter(None, map(os.environ.get, _PULL_REQUEST_TARGET)), None)


# The order of stored commits: git's first-parent line, and time for what git does not know.

UNKNOWN = -1  # the place of a commit that is not on the line
_HASH = re.compile(r"[0-9a-f]{6,64}")  # anything shorter is as likely to be a build number
_FULL_LENGTHS = (40, 64)  # SHA-1 and SHA-256


class CommitOrder:
    """Places commits along the main line, asking git once however many there are.

    With no repository, only time orders them.
    """

    def __init__(self, repo: Repo | None) -> None:
        self._repo = repo
        self._main_line, beyond = _first_parents(repo) if repo else ([], [])
        # The odd places are left for the branches that were merged.
        self._places = {commit: 2 * at for at, commit in enumerate(self._main_line + beyond)}
        self._hashes = sorted(self._places)

    def place(self, name: str) -> int | None:
        """How far along the line a hash, short hash or tag is; None if it is not on it.

        A merged branch's commits stand just before their merge.
        """
        if commit := self._full_hash(name):
            return self._places[commit]
        return self._merged.get(name) if len(name) in _FULL_LENGTHS else None

    def places(self, names: Sequence[str | None]) -> Ints:
        """As `place`, with UNKNOWN for those that are not on the line."""
        places = (self.place(name or "") for name in names)
        return np.array([UNKNOWN if place is None else place for place in places], np.int64)

    def is_on_main(self, name: str) -> bool:
        """False for the commits of a branch that is only checked out."""
        place = self.place(name)
        return place is not None and (place < 2 * len(self._main_line) or not self._main_line)

    def names(self, stored: Iterable[str]) -> dict[str, str]:
        """One name for each commit, however it was spelt: its full hash, where that is known."""
        spellings = set(stored)
        full = sorted({name.lower() for name in spellings if len(name) in _FULL_LENGTHS})
        return {name: self._full_hash(name) or _completed(name, full) or name for name in spellings}

    def arrange(self, names: Sequence[str | None]) -> list[int]:
        """The indices of `names`, oldest commit first. They must be given in order of time."""
        order: list[int] = in_order(self.places(names)).tolist()
        return order

    def _full_hash(self, name: str) -> str | None:
        if name in self._places:
            return name
        return _completed(name, self._hashes) or self.tags.get(name)

    @functools.cached_property
    def _merged(self) -> dict[str, int]:
        """The place of each commit that came to the main line through a merge's other parent."""
        if not (self._repo and self._main_line):
            return {}
        lines = self._repo.ask("rev-list", "--parents", self._main_line[-1], "--") or ""
        parents = {commit: rest for commit, *rest in map(str.split, lines.splitlines())}
        places: dict[str, int] = {}
        for merge in self._main_line:
            waiting = parents.get(merge, [])[1:]
            while waiting:
                if (commit := waiting.pop()) not in self._places and commit not in places:
                    places[commit] = self._places[merge] - 1
                    waiting += parents.get(commit, ())
        return places

    @functools.cached_property
    def tags(self) -> dict[str, str]:
        """The commit of each tag that is on the line."""
        if not (self._repo and self._places):
            return {}
        columns = "--format=%(refname:strip=2) %(objectname) %(*objectname)"
        lines = (self._repo.ask("for-each-ref", columns, "refs/tags") or "").splitlines()
        return {words[0]: words[-1] for words in map(str.split, lines) if words[-1] in self._places}


def in_order(places: Ints) -> Ints:
    """The indices that sort places which come in order of time.

    An UNKNOWN one, such as a commit that a force-push or a shallow clone left out, follows the
    furthest commit that had been run by then.
    """
    reached = np.where(places == UNKNOWN, np.maximum.accumulate(places), places)
    return np.argsort(reached, kind="stable")


def _first_parents(repo: Repo) -> tuple[list[str], list[str]]:
    """The main branch's, and those that the checkout has beyond it. Oldest first."""
    flags = ("--first-parent", "--topo-order", "--reverse", "--ignore-missing")
    branches = repo.main_branches()
    main_line = repo.ask("rev-list", *flags, *branches, "--") if branches else None
    # A branch that main has merged is no part of main's line, even while it is checked out.
    beyond = repo.ask("rev-list", *flags, "HEAD", *(f"^{name}" for name in branches), "--")
    return (main_line or "").split(), (beyond or "").split()


def _completed(name: str, hashes: Sequence[str]) -> str | None:
    """The only one of the sorted hashes that starts with the name."""
    start = name.lower()
    if not _HASH.fullmatch(start):
        return None
    at = bisect.bisect_left(hashes, start)
    candidates = [commit for commit in hashes[at : at + 2] if commit.startswith(start)]
    return candidates[0] if len(candidates) == 1 else None
