"""What a command is going to measure, as a value.

Planning reads the suite and git, and refuses what is wrong with the request. It launches, builds
and stores nothing, so it is also done before a cloud cluster is paid for.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainpace.dependencies.requirement import Requirement
from trainpace.measure.budget import BUDGET_PER_CASE
from trainpace.measure.checkouts import working_tree
from trainpace.model.case import Case, Command, case_name, command_text, fewest_first
from trainpace.model.comparison import WORKING_TREE, Side
from trainpace.model.errors import TrainpaceError, did_you_mean, first_few
from trainpace.model.options import Options
from trainpace.model.secrets import redact, remember
from trainpace.repo.worktree import Snapshot, snapshot_commit
from trainpace.stats.interval import MIN_LAUNCHES
from trainpace.suite.edits import CaseEdit, find_edits
from trainpace.suite.load import Suite
from trainpace.suite.project import (
    BaseSuite,
    Project,
    base_suite,
    builds_differ,
    head_suite,
    suite_at,
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What all plans have."""

    project: Project
    options: Options
    suite: Suite  # without cases, where they come from the command line
    notes: Sequence[str] = ()
    commits: Mapping[str, str] = field(default_factory=dict)  # that it needs, by argument
    base_with: Sequence[Requirement] = ()
    head_with: Sequence[Requirement] = ()


def requirements_of(texts: Sequence[str], options: Options) -> list[Requirement]:
    """Those of --base-with or --head-with. A range stands for the newest release in it."""
    requirements = []
    for text in [texts] if isinstance(texts, str) else texts:
        requirement = Requirement.parse(text, options.folder)
        if text.endswith((".txt", ".toml", ".lock")):
            raise TrainpaceError(
                f"{redact(text)} is a list of requirements; give each with a flag of its own, or "
                "compare two revisions, which get their own pins"
            )
        if (path := requirement.path) and not path.exists():
            raise TrainpaceError(f"cannot install {redact(text)}: there is no {redact(str(path))}")
        if path and options.cluster:
            raise TrainpaceError(
                f"with --cluster, a requirement is a name or a URL, and {text} is a path here; "
                "--base-env and --head-env can send a wheel"
            )
        requirements.append(replace(requirement, wants_newest=True))
    return requirements


def _with(side: str, requirements: Sequence[Requirement]) -> str:
    names = [each.path.name if each.path else str(each) for each in requirements]
    return f"{side} with {first_few(names, 3)}" if names else side


@dataclass(frozen=True)
class Revision:
    """One side of a comparison of revisions."""

    name: str
    files: Snapshot
    cases: Mapping[str, Case]  # those that were chosen of its own suite, by name

    @property
    def side(self) -> Side:
        return Side(self.name, self.files.commit, self.files.dirty)


@dataclass(frozen=True, kw_only=True)
class RevisionsPlan(Plan):
    """Two revisions, and how the head has edited the base's suite."""

    base: Revision
    head: Revision
    base_suite: BaseSuite
    edits: Mapping[str, CaseEdit]
    builds_differ: bool  # the base's suite would make another work tree of the head


def plan_comparison(base: str | None, head: str | None, options: Options) -> RevisionsPlan:
    base_with = requirements_of(options.base_with, options)
    head_with = requirements_of(options.head_with, options)
    head = head or (base if base_with or head_with else None)  # one revision serves both sides
    project = Project.find(options)
    repo = project.require_repo()
    commits = {"head": repo.resolve(head)} if head else {}
    if base:
        commits["base"] = repo.resolve(base)
    else:
        commits["base"], branch = repo.merge_base()
        base = f"merge base with {branch}"
    suite = head_suite(project, commits.get("head"), commits["base"])
    if not any(options.selects(case.name) for case in suite.cases):
        _refuse_unknown_keywords(project, commits["base"], suite, options)
    base_files = snapshot_commit(repo, commits["base"])
    head_files = (
        snapshot_commit(repo, commits["head"]) if head else working_tree(project, suite, options)
    )
    old_suite = base_suite(project, base_files, head_files, suite, options)
    old, new = (
        {case.name: options.adjust(case) for case in cases if options.selects(case.name)}
        for cases in (old_suite.suite.cases, suite.cases)
    )
    refuse_paths_into_checkout(new.values(), head_files)
    rebuilt = builds_differ(old_suite, suite, project, base_files, options)
    notes = [old_suite.note] if old_suite.note else []
    if not repo.is_ancestor(commits["base"], commits.get("head", "HEAD")):
        notes.append(f"{base} is not an ancestor of the head, so its own changes are compared too")
    base, head = _with(base, base_with), _with(head or WORKING_TREE, head_with)
    return RevisionsPlan(
        project=project,
        options=options,
        suite=suite,
        notes=notes,
        commits=commits,
        base_with=base_with,
        head_with=head_with,
        base=Revision(f"{base} (base)" if base == head else base, base_files, old),
        head=Revision(head, head_files, new),
        base_suite=old_suite,
        edits=find_edits(old.values(), new.values(), options.tolerance, rebuilt),
        builds_differ=rebuilt,
    )


def _refuse_unknown_keywords(project: Project, base: str, suite: Suite, options: Options) -> None:
    """-k may name a case that only the base has."""
    try:
        old = suite_at(project, base)
    except TrainpaceError:
        old = None
    options.select({case.name: case for case in (*suite.cases, *(old or suite).cases)}.values())


def refuse_paths_into_checkout(cases: Iterable[Case], files: Snapshot) -> None:
    """With an absolute path to the script, both sides would run the same file."""
    named = re.compile(re.escape(str(files.root)) + r"""(?:/([^\s'";&|]*)|(?=[\s'";&|]|$))""")
    for case in cases:
        text = command_text(case.command)
        for match in named.finditer(text):
            path = (match[1] or "").rstrip("/")
            enters = re.search(r"""\bcd\s+['"]?$""", text[: match.start()])
            is_code = path.endswith((".py", ".sh")) and (
                path in files.files or path in files.changed
            )
            if enters or is_code:
                raise TrainpaceError(
                    f"the command of {case.name} names {match[0]}, so both sides would run the "
                    "working tree's code; write the path relative to the suite"
                )


@dataclass(frozen=True, kw_only=True)
class CommandsPlan(Plan):
    """Commands to compare with the first."""

    cases: Mapping[str, Case]  # by the name of the side


def plan_commands(commands: Sequence[Command], options: Options) -> CommandsPlan:
    base_with = requirements_of(options.base_with, options)
    head_with = requirements_of(options.head_with, options)
    if len(commands) == 1 and (base_with or head_with):
        commands = [*commands, *commands]
    if len(commands) < 2 or not all(commands):
        raise TrainpaceError(
            "give --command at least twice, each with a command; the first is the base. "
            "With --base-with or --head-with, one serves both sides"
        )
    for command in commands:
        remember(command)
    # Before they are numbered, since two commands may differ only in a secret.
    texts = [redact(command_text(command)) for command in commands]
    texts = [_with(text, head_with if at else base_with) for at, text in enumerate(texts)]
    cases = {}
    for number, (command, text) in enumerate(zip(commands, texts, strict=True), 1):
        side = text if texts.count(text) == 1 else f"{text} ({number})"
        name = "command" if len(commands) == 2 else f"command {number}"
        cases[side] = options.adjust(Case(name, command))
    return CommandsPlan(
        project=Project.find(options),
        options=options,
        suite=Suite(()),
        base_with=base_with,
        head_with=head_with,
        cases=cases,
    )


@dataclass(frozen=True, kw_only=True)
class AxisPlan(Plan):
    """Groups of cases that differ only on one axis of the matrix: a base, and its heads."""

    groups: Sequence[tuple[Case | None, Sequence[Case]]]


def plan_axis(axis: str, options: Options) -> AxisPlan:
    """-k chooses among the heads. A base comes with its own."""
    if options.rule_out is not None:
        raise TrainpaceError(
            "--rule-out has no use with --by, where no change gates; give the benchmark a "
            "min_speedup, and add --strict"
        )
    if options.base_with or options.head_with:
        raise TrainpaceError(
            "--base-with and --head-with have no use with --by; give each value its own `venv`"
        )
    project = Project.find(options)
    suite = project.suite()
    without = [name for name, matrix in suite.matrices.items() if len(matrix.get(axis, ())) < 2]
    cases = [case for case in suite.cases if case.benchmark not in without]
    if not cases:
        axes = {name: None for matrix in suite.matrices.values() for name in matrix if name != axis}
        raise TrainpaceError(f"no benchmark has two values of '{axis}'. {did_you_mean(axis, axes)}")

    def group(case: Case) -> str:
        return case_name(case.benchmark, {**case.params, axis: ""})

    def is_base(case: Case) -> bool:
        return case.params[axis] == suite.matrices[case.benchmark][axis][0]

    bases = {group(case): options.adjust(case) for case in cases if is_base(case)}
    heads: dict[str, list[Case]] = {}
    for case in options.select(case for case in cases if not is_base(case)):
        heads.setdefault(group(case), []).append(case)
    notes = [f"left out, having no two values of {axis}: {', '.join(without)}"] if without else []
    groups = [(bases.get(name), cases) for name, cases in heads.items()]
    return AxisPlan(project=project, options=options, suite=suite, notes=notes, groups=groups)


@dataclass(frozen=True, kw_only=True)
class LaunchPlan(Plan):
    """Launches of cases that are compared with nothing."""

    cases: Sequence[Case]
    rounds: int
    min_rounds: int = 1  # that each case needs; the default budget grows to hold them
    budget: float | None = None


def plan_run(project: Project, options: Options, rounds: int) -> LaunchPlan:
    suite = project.suite()
    return LaunchPlan(
        project=project,
        options=options,
        suite=suite,
        cases=options.select(suite.cases),
        rounds=rounds,
        budget=options.budget,
    )


def plan_scale(project: Project, options: Options, rounds: int) -> LaunchPlan:
    """The cases that have a curve. -k chooses among them, and a case brings its baseline.

    A set number of launches, not "until it is narrow", keeps the intervals honest.
    """
    plan = plan_run(project, replace(options, keywords=()), rounds)
    by_name, baselines = {case.name: case for case in plan.cases}, plan.suite.speedup_baselines
    if not baselines:
        raise TrainpaceError(
            "no benchmark runs at two sizes; add `matrix = { devices = [1, 2] }` or a `nodes` "
            "axis, or read stored runs with --stored"
        )
    on_curve = [case for case in plan.cases if case.name in {*baselines, *baselines.values()}]
    chosen = {case.name for case in options.select(on_curve)} & baselines.keys()
    if not chosen:
        raise TrainpaceError("-k leaves only baselines; choose a benchmark, or a larger size")
    chosen |= {baselines[name] for name in chosen}
    benchmarks = {case.benchmark for case in on_curve}
    without = {case.benchmark: None for case in plan.cases if case.benchmark not in benchmarks}
    return replace(
        plan,
        options=options,
        notes=[f"left out, having only one size: {', '.join(without)}"] if without else [],
        cases=[by_name[name] for name in fewest_first(name for name in by_name if name in chosen)],
        min_rounds=min(MIN_LAUNCHES, rounds),
        budget=options.budget or BUDGET_PER_CASE * len(chosen),
    )
