"""Finds the user's suite and repository, and the suite that a revision has."""

import contextlib
import functools
import os
import posixpath
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from trainpace.model.case import Case
from trainpace.model.comparison import Side
from trainpace.model.errors import TrainpaceError
from trainpace.model.options import Options
from trainpace.model.units import short_commit
from trainpace.repo.git import LINK_MODE, Repo
from trainpace.repo.venv import project_name
from trainpace.repo.worktree import Snapshot
from trainpace.suite.edits import describe_edits
from trainpace.suite.load import FILE_NAME, Suite, load_suite, parse_suite

# A folder that has one of these is a Paddle CE task.
TASK_SCRIPT = "run.xsh"
TASK_DECLARATIONS = ("continuous_evaluation.py", "_ce.py")


@dataclass(frozen=True)
class Project:
    """The code that a command is about: its suite, and its repository if it has one."""

    suite_file: Path  # it need not exist
    repo: Repo | None
    tasks: tuple[Path, ...] = ()  # their folders, where the suite is one of Paddle CE tasks

    @staticmethod
    def find(options: Options) -> "Project":
        """By --suite, or else the nearest trainpace.toml up to the repository's root."""
        here = options.folder.resolve()
        if options.suite:
            given = here / options.suite.expanduser()
            file = given / FILE_NAME if given.is_dir() else given
            file = file.parent.resolve() / file.name
            tasks = find_task_folders(file.parent) if given.is_dir() and not file.exists() else []
            return Project(file, Repo.find(file.parent) or Repo.find(here), tuple(tasks))
        repo = Repo.find(here)
        root = repo.root if repo else here
        folders = [folder for folder in (here, *here.parents) if folder.is_relative_to(root)]
        nearest = next((folder for folder in folders if (folder / FILE_NAME).exists()), root)
        return Project(nearest / FILE_NAME, repo)

    @property
    def root(self) -> Path:
        return self.repo.root if self.repo else self.suite_file.parent

    @property
    def suite_in_root(self) -> str | None:
        """The suite's path within the project; None for one that is kept outside it."""
        inside = self.suite_file.is_relative_to(self.root)
        return self.suite_file.relative_to(self.root).as_posix() if inside else None

    @functools.cached_property
    def package(self) -> str:
        """The name of its own package, or "" if it declares none."""
        beside_suite = project_name(self.suite_file.parent) if self.suite_in_root else ""
        return beside_suite or project_name(self.root)

    def suite(self) -> Suite:
        self._refuse_tasks()
        return load_suite(self.suite_file)

    def require_repo(self) -> Repo:
        self._refuse_tasks()
        if self.repo is None:
            raise TrainpaceError(
                f"{self.root} is not in a git repository, so it has no revisions; "
                "compare two commands with --command, or two logs with --log"
            )
        return self.repo

    def why_not_mainline(self, side: Side) -> str | None:
        if self.repo is None or side.commit is None:
            return None
        if side.dirty:
            return "the tree has uncommitted or untracked changes"
        return self.repo.why_off_main_line(side.commit)

    def _refuse_tasks(self) -> None:
        if self.tasks:
            raise TrainpaceError(
                f"{self.suite_file.parent} is a folder of Paddle CE tasks, which this command "
                "cannot take; list, run, import, history and accept can, and run judges each task "
                "against its latest_kpis"
            )


def case_for_logs(options: Options) -> Case:
    """The rules to read logs by: those of --pattern, and of one benchmark if --suite is given."""
    if not options.suite:
        return options.adjust(Case("log", ""))
    first, *others = options.select(Project.find(options).suite().cases)
    for case in others:
        if (case.metrics, case.samples_per_step) != (first.metrics, first.samples_per_step):
            raise TrainpaceError("the suite's cases have different metrics; choose one with -k")
    return first


def find_task_folders(root: Path) -> list[Path]:
    """Paddle CE tasks at any depth. A folder whose name starts with two underscores is disabled."""
    candidates = []
    for place, folders, files in os.walk(root):
        # A task may copy a whole model repository, with tasks of its own, into its folder.
        if TASK_SCRIPT in files:
            folders.clear()
        folders[:] = [name for name in folders if not name.startswith(("__", "."))]
        # A link may be to a task, but is more often to a data set, so none is searched.
        links = filter(Path.is_symlink, (Path(place, name) for name in folders))
        candidates += [Path(place), *links]
    marks = (TASK_SCRIPT, *TASK_DECLARATIONS)
    return [path for path in candidates if any(os.access(path / name, os.F_OK) for name in marks)]


def suite_at(project: Project, commit: str) -> Suite | None:
    """None if the commit has no file where the project has its suite."""
    path, repo = project.suite_in_root, project.require_repo()
    data = repo.read(commit, path) if path else None
    if path and data and (repo.ask("ls-tree", commit, "--", path) or "").startswith(LINK_MODE):
        target = posixpath.join(posixpath.dirname(path), os.fsdecode(data))
        data = repo.read(commit, posixpath.normpath(target))
    return None if data is None else parse_suite(data, f"{path} at {short_commit(commit)}")


def head_suite(project: Project, head: str | None, base: str) -> Suite:
    """The suite of the commit `head`, or of the working tree. One that was deleted has no cases."""
    if head and (suite := suite_at(project, head)):
        return suite
    if not project.suite_file.exists():
        with contextlib.suppress(TrainpaceError):
            if suite := suite_at(project, base):
                return replace(suite, cases=(), matrices={})
    return project.suite()


@dataclass(frozen=True)
class BaseSuite:
    """The suite that judges both sides of a comparison."""

    suite: Suite
    project: Project  # with the suite's file where the base has it
    note: str | None = None  # whose rules apply, if the suites differ


def base_suite(
    project: Project, base: Snapshot, head: Snapshot, suite: Suite, options: Options
) -> BaseSuite:
    """`suite`, the head's, stands in for one that is absent or broken, so that a fix can pass."""
    assert base.commit
    if project.suite_in_root is None:
        return BaseSuite(suite, project)
    for path in _suite_paths(project, base, head, options):
        at_base = replace(project, suite_file=project.root / path)
        try:
            old = suite_at(at_base, base.commit)
        except TrainpaceError as error:
            if at_base.suite_file.name != project.suite_file.name:
                continue  # some other TOML file
            note = f"the base's suite is not valid, so the head's judges both sides: {error}"
            return BaseSuite(suite, project, note)
        if old:
            moved = [] if path == project.suite_in_root else [f"moved from {path}"]
            edits = describe_edits(old, suite, moved)
            note = f"the suite was edited ({edits}); the base's suite judges both sides"
            return BaseSuite(old, at_base, note if edits else None)
    return BaseSuite(suite, project, "the base has no suite, so the head's judges both sides")


def _suite_paths(project: Project, base: Snapshot, head: Snapshot, options: Options) -> list[str]:
    """Where the base may have its suite, the likeliest first: the head may have moved or renamed
    it, or hidden it behind one in a nearer folder."""
    head_path = PurePosixPath(project.suite_in_root or "")
    deleted = {path for path in head.changed if not (head.root / path).exists()}
    gone = [
        path
        for path in base.files
        if path.endswith(".toml") and (path in deleted or path not in head.files)
    ]
    gone.sort(key=lambda path: PurePosixPath(path).name != head_path.name)
    if options.suite:
        return [str(head_path), *gone]
    here = options.folder.resolve()
    nearer = [
        path
        for path in gone
        if PurePosixPath(path).name == FILE_NAME
        and here.is_relative_to((project.root / path).parent)
    ]
    above = [str(folder / FILE_NAME) for folder in head_path.parents]
    return sorted({*nearer, *above}, key=len, reverse=True) + gone


def builds_differ(
    base: BaseSuite, head: Suite, project: Project, files: Snapshot, options: Options
) -> bool:
    """Whether the base's suite would make another work tree of the head. `files` are the base's."""
    old, folder = base.suite, PurePosixPath(project.suite_in_root or "").parent
    setup_differs = (old.setup, old.setup_inputs) != (head.setup, head.setup_inputs)
    added_links = [str(folder / link) for link in head.link if link not in old.link]
    return (
        (setup_differs and not options.head_env)
        or base.project.suite_file.parent != project.suite_file.parent
        or not set(old.link) <= set(head.link)
        # A link over the base's own files would give both sides the same ones.
        or bool(files.matching(added_links))
    )
