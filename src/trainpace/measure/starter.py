"""init and list: write a starter suite, and show what a suite holds."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainpace.model.case import Case, speedup_entry
from trainpace.model.comparison import Side
from trainpace.model.errors import TrainpaceError, refusing_without_unix
from trainpace.model.machine import RunEnvironment
from trainpace.model.metric import (
    COUNTS,
    RUN_TIME,
    SPEEDUP,
    STANDARD,
    THROUGHPUT,
    TRAINER_RATE,
    WALL_STEP_TIME,
    Metric,
    declaration,
)
from trainpace.model.options import Activity, Options
from trainpace.model.outcomes import Listing
from trainpace.model.run import Run
from trainpace.model.units import format_value
from trainpace.paddle_ce.tasks import list_tasks, tasks_of
from trainpace.suite.load import FILE_NAME
from trainpace.suite.project import Project


def init_suite(
    words: Sequence[str], options: Options, force: bool = False
) -> tuple[Path, Run | None]:
    """Write the suite. Gives its path and the trial run, if there was a command to try."""
    file = options.folder / (options.suite or FILE_NAME)
    file = file / FILE_NAME if file.is_dir() else file
    if file.exists() and not force:
        raise TrainpaceError(f"{file} exists; add --force to replace it")
    command = words[0] if len(words) == 1 else shlex.join(words) or "python train.py"
    run = (
        _try(command, file.parent, options)
        if words or (file.parent / "train.py").exists()
        else None
    )
    file.write_text(_starter(command, run, options.hooks), encoding="utf-8")
    return file, run


def _try(command: str, folder: Path, options: Options) -> Run:
    with refusing_without_unix():  # which `list` does not need
        from trainpace.measure.session import open_session
        from trainpace.measure.task import Checkout, Variant

    with open_session(Project.find(options), options) as session:
        case = options.adjust(Case(_name(command), command))
        options.progress.show(Activity(f"trying {command}"))
        variant = Variant(case, Checkout(Side("trial"), RunEnvironment(folder)))
        run = session.executor.launch(variant.job(seed=1))
    if run.status != "ok":
        lines = "".join(f"\n  {line}" for line in run.tail)
        raise TrainpaceError(f"no suite was written, since the command failed: {run.cause}{lines}")
    return run


def _name(command: str) -> str:
    match = re.search(r"([\w-]+)\.(?:py|sh)\b|-m [\w.]*?(\w+)(?: |$)", command, re.ASCII)
    return (match[1] or match[2]) if match else "train"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _starter(command: str, run: Run | None, hooks: bool) -> str:
    name = _name(command)
    lines = [
        '# setup = "pip install ."  # once for each revision, cached',
        '# link = ["data"]          # ignored paths that the command needs',
        "",
        f"[benchmark.{name}]",
        f"command = {_quoted(command)}",
    ]
    if not hooks:
        lines.append("hooks = false")
    if run and run.stop == "steady":  # a comparison would look at no step after these
        lines.append(f"# steps = {run.last_step}  # it was steady by then; later steps go unseen")
    elif run and run.stop:
        lines.append(f"steps = {run.last_step}")
    if not run or THROUGHPUT not in run.metrics:
        lines.append("# samples_per_step = 32  # gives a throughput")
    lines.append("# matrix = { batch = [16, 64] }  # then write {batch} in the command")
    metrics = (
        {metric: series for metric, series in run.metrics.items() if series.value is not None}
        if run
        else {}
    )
    if metrics:
        lines += ["", "# The trial run gave these. Standard metrics need no entry."]
        lines += [
            f"#   {_quoted(metric)[1:-1]}: {format_value(series.value, series.unit)}"
            for metric, series in metrics.items()
        ]
    for metric, series in metrics.items():
        if metric not in (*STANDARD, TRAINER_RATE):
            key = metric if re.fullmatch(r"[\w-]+", metric, re.ASCII) else _quoted(metric)
            better = f'better = "{series.better}"' if series.better else '# better = "lower"'
            lines += ["", f"[benchmark.{name}.metric.{key}]", better, "gate = false"]
    return "\n".join(lines) + "\n"


def list_suite(options: Options | None = None) -> Listing:
    """The cases, with an entry for every standard metric and no setting left at None."""
    options = options or Options()
    project = Project.find(options)
    if project.tasks:
        return list_tasks(tasks_of(project), options)
    suite = project.suite()
    baselines = suite.speedup_baselines
    cases = [
        replace(
            case,
            metrics={rule.name: _settled(rule, options) for rule in _rules(case, baselines)},
        )
        for case in options.select(suite.cases)
    ]
    return Listing(tuple(cases))


def _rules(case: Case, baselines: dict[str, str]) -> list[Metric]:
    usual = [name for name in STANDARD if name not in (RUN_TIME, WALL_STEP_TIME)]
    rules = {name: case.metric(name) for name in (*usual, *case.metrics)}
    if case.name in baselines:
        rules.setdefault(SPEEDUP, Metric(SPEEDUP, gate=False))
    elif speedup_entry(case):  # the baseline has none
        del rules[SPEEDUP]
    return list(rules.values())


def _settled(rule: Metric, options: Options) -> Metric:
    is_count = rule.name in COUNTS and not (rule.pattern or rule.unit or rule.better)
    return replace(
        rule,
        better=rule.better or ("lower" if is_count else declaration(rule.name).better),
        tolerance=(rule.count_tolerance if is_count else rule.tolerance_or)(options.tolerance),
        gate=rule.gates,
    )
