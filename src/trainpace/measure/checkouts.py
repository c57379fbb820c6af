"""Gets a side's code ready to run: in a work tree with its build, or where it stands."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from trainpace.execute.local import run_to_end
from trainpace.execute.outcome import refuse_full_disk
from trainpace.measure.session import Session
from trainpace.measure.task import Checkout, built_environment
from trainpace.model.case import Command
from trainpace.model.comparison import WORKING_TREE, Side
from trainpace.model.errors import TrainpaceError, first_few
from trainpace.model.machine import RunEnvironment
from trainpace.model.options import Activity, Options, Progress
from trainpace.model.run import Run
from trainpace.repo import conditions, venv
from trainpace.repo.builds import Build, Builder, BuildRecipe, SetupFailed
from trainpace.repo.git import GitError
from trainpace.repo.venv import module_homes
from trainpace.repo.worktree import (
    Snapshot,
    WorkTree,
    snapshot_folder,
    snapshot_working_tree,
    with_content,
)
from trainpace.store.database import Location
from trainpace.suite.load import Suite
from trainpace.suite.project import Project


def working_tree(project: Project, suite: Suite, options: Options) -> Snapshot:
    """The project's files as they are now, without what trainpace itself writes or links."""
    store = Location.of(options.store_place(project.root))
    ignored = [*store.own_paths(), options.cache_place(project.root)]
    ignored += [project.root / link for link in _from_root(project, suite.link)]
    ignored += [options.output.resolve()] if options.output else []
    if project.repo and project.repo.commit("HEAD"):
        return snapshot_working_tree(project.repo, ignored)
    return snapshot_folder(project.root, ignored) if suite.setup else Snapshot(project.root)


def in_place(side: Side, folder: Path, env: Path | None) -> Checkout:
    """A side that runs where it stands, in the environment that the user built for it, if any."""
    return Checkout(side, RunEnvironment(folder, env and built_environment(env)))


def _suite_folder(project: Project) -> PurePosixPath:
    """Within the project. Commands and the suite's paths are relative to it."""
    return PurePosixPath(project.suite_in_root or "").parent


def _from_root(project: Project, paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(str(_suite_folder(project) / path) for path in paths)


@dataclass(frozen=True)
class _SetupRunner:
    """Runs one side's `setup`, and says when a failure is the disk's."""

    side: str
    progress: Progress
    suite_has_env: bool

    def run(self, command: Command, environment: RunEnvironment, log: Path) -> int:
        without = ", without the suite's env, which is for benchmarks" if self.suite_has_env else ""
        self.say(f"running setup{without}; its log is {log}")
        self.progress.show(Activity(f"building {self.side}"))
        exit_code = run_to_end(command, environment, log)
        # A parallel build goes on for long after its first error, and a script may hide one.
        lines = log.read_text(errors="replace").splitlines() if exit_code else []
        cause = f"exit code {exit_code}; its log is {log}"
        run = Run(f"{self.side}: setup", "failed", cause=cause, tail=tuple(lines))
        refuse_full_disk(run, environment.folder)
        return exit_code

    def say(self, text: str) -> None:
        self.progress.say(f"{self.side}: {text}")

    @contextlib.contextmanager
    def explaining_full_disk(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, GitError, venv.PythonError) as error:
            # Git does not say why it cannot write a file, so the disk itself is looked at too.
            # The path in a copy's error is that of its source.
            cause = getattr(error, "strerror", None) or str(error)[:500]
            run = Run(f"{self.side}: its work tree", "failed", cause=cause)
            refuse_full_disk(run, next(filter(Path.exists, (folder, *folder.parents))))
            raise


class _SpareTrees:
    """Work trees of one side, one for each case that is running."""

    def __init__(self, first: WorkTree, make: Callable[[Path], WorkTree]) -> None:
        self._free, self._make = [first], make
        self._home, self._name = first.folder.parent, first.folder.name

    @contextlib.contextmanager
    def borrow(self) -> Iterator[WorkTree]:
        """Any thread may call this. A tree is made only when all the others are out."""
        try:
            tree = self._free.pop()
        except IndexError:
            tree = self._make(self._home / uuid.uuid4().hex[:6] / self._name)
        try:
            yield tree
        finally:
            tree.reset()  # a launch that lost its nodes was never cleaned up after
            self._free.append(tree)


class Checkouts:
    """Prepares the sides of one suite."""

    def __init__(self, session: Session, suite: Suite, project: Project | None = None) -> None:
        """`project` is the session's, unless this suite's file lies elsewhere."""
        self._session, self._suite = session, suite
        self._project, self._options = project or session.project, session.options
        self._folder = _suite_folder(self._project)
        self._links = _from_root(self._project, suite.link)
        # By a side's folder: its build, and the way to make the side again from a new one.
        self._built: dict[Path, tuple[Build, Callable[[], Checkout]]] = {}

    def here(self) -> Checkout:
        """This checkout. It needs a work tree only if it has to be built."""
        snapshot = working_tree(self._project, self._suite, self._options)
        given = self._options.head_env
        if self._suite.setup and not given:
            return self.isolated(WORKING_TREE, snapshot, self._suite.setup, None)
        folder = self._project.suite_file.parent
        side = Side(WORKING_TREE, snapshot.commit, snapshot.dirty)
        return replace(in_place(side, folder, given), suite_folder=folder)

    def isolated(
        self,
        name: str,
        snapshot: Snapshot,
        setup: Command | None,
        env: Path | None,
        afresh: bool = False,
    ) -> Checkout:
        """A work tree of the snapshot, whose Python imports that tree's code and no other's."""
        for link in self._links:
            if not (self._project.root / link).exists():
                raise TrainpaceError(f"{self._project.suite_file}: link: {link} does not exist")
        with_content(snapshot)
        home, root = self._session.scratch / uuid.uuid4().hex[:6], self._project.root
        # The working tree's own environment may hold it, built, as an editable install.
        foreign = () if env and name.startswith(WORKING_TREE) else (root,)
        checkout = Checkout(
            Side(name, snapshot.commit, snapshot.dirty),
            RunEnvironment(
                home / "tree" / self._folder, env and built_environment(env), home / "tree", foreign
            ),
            self._project.suite_file.parent,
        )
        runner, build = _SetupRunner(name, self._options.progress, self._has_env), None
        if setup and not env:
            try:
                build = self._builder.build(snapshot, self._recipe(setup), runner, afresh)
            except SetupFailed as failure:
                run = Run("", "failed", cause=str(failure), tail=failure.tail)
                return replace(checkout, build_failure=run)
            if build.reused:
                runner.say("using the cached build")
            again = functools.partial(self.isolated, name, snapshot, setup, env, afresh=True)
            self._built[checkout.environment.folder] = build, again
        with runner.explaining_full_disk(home):
            return self._fill(checkout, home, snapshot, build, runner)

    def alike(self, head: Checkout, base: Checkout) -> tuple[Checkout, Checkout]:
        """The two, with a cached build made again if time alone may have set them apart.

        An unpinned `pip install` gets other releases today than when that build was made.
        """
        new, old = (self._built.get(checkout.environment.folder) for checkout in (head, base))
        packages = new and old and new[0].drifted_from(old[0])
        if not packages:
            return head, base

        def renewed(checkout: Checkout) -> Checkout:
            build, again = self._built[checkout.environment.folder]
            if self._builder.made(build):
                return checkout
            self._options.progress.say(
                f"{checkout.side.name}: building again, as the other side's build has another "
                f"release of {first_few(packages)}"
            )
            return again()

        return renewed(head), renewed(base)

    def _fill(
        self,
        checkout: Checkout,
        home: Path,
        snapshot: Snapshot,
        build: Build | None,
        runner: _SetupRunner,
    ) -> Checkout:
        environment, root, copy = checkout.environment, home / "tree", None
        if build:
            made_in = Path(build.record.made_in)
            copy = venv.EnvironmentCopy(build.folder, made_in, home, self._caller)
            environment = replace(
                environment, venv=copy.folder, foreign=(*environment.foreign, build.products.tree)
            )
        elif not environment.venv and self._caller.sees_project:
            venv.create(home / "env", self._caller, with_pip=False)
            environment = replace(environment, venv=home / "env")
        stale = []
        if not checkout.environment.venv:  # one that the user built is taken as it is
            installed = venv.site_folder(environment.venv) if environment.venv else home
            stale = [
                module
                for module in self._caller.project_modules
                if not (installed / module).exists() and not (installed / f"{module}.py").exists()
            ]
        products = build.products if build else None
        tree = WorkTree(snapshot, root, self._links, products)

        def spare_tree(folder: Path) -> WorkTree:
            with runner.explaining_full_disk(folder):
                return WorkTree(snapshot, folder, self._links, products)

        def reset() -> None:
            with runner.explaining_full_disk(home):
                tree.reset()
                if copy:
                    copy.reset()
            if build:
                self._refuse_if_shared_and_altered(build)

        return replace(
            checkout,
            environment=replace(
                environment, packages=module_homes([environment.folder, root], stale)
            ),
            reset=reset,
            notes=(build.note,) if build and build.note else (),
            borrow=_SpareTrees(tree, spare_tree).borrow,
        )

    def _refuse_if_shared_and_altered(self, build: Build) -> None:
        users = sum(other.folder == build.folder for other, _ in self._built.values())
        if users > 1 and (paths := build.altered()):
            raise TrainpaceError(
                f"a launch changed {build.folder / paths[0]}, in the build that both sides share; "
                "have it write to {output}, or to a path relative to the suite"
            )

    def _recipe(self, setup: Command) -> BuildRecipe:
        inputs = _from_root(self._project, self._suite.setup_inputs)
        suite_file = self._project.suite_in_root or ""
        return BuildRecipe(setup, str(self._folder), inputs, self._links, suite_file)

    @property
    def _has_env(self) -> bool:
        return all(case.env for case in self._suite.cases)

    @functools.cached_property
    def _builder(self) -> Builder:
        session, root = self._session, self._project.root
        machine = conditions.of_machine(session.machine, self._caller, root, self._project.package)
        return Builder(session.cache, self._caller, machine, session.stack)

    @functools.cached_property
    def _caller(self) -> venv.Interpreter:
        return venv.callers_python(self._project.root, self._project.package)
