"""The flags that commands share, each declared once.

A command names those that it takes in `invocation.takes`. One that sets an option has the name of
its field in `Options`, and reaches it with no word from the command.
"""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from trainpace.model.errors import TrainpaceError
from trainpace.model.units import parse_duration, parse_rule_out, parse_tolerance


class Flag(NamedTuple):
    """One flag, as the parameter that Typer makes it from."""

    name: str
    annotation: object
    default: object
    sets_option: bool


class FormatName(StrEnum):
    """The values of --format."""

    terminal = "terminal"
    json = "json"
    markdown = "markdown"
    csv = "csv"
    junit = "junit"
    html = "html"


class _Schedule(StrEnum):
    auto = "auto"
    turns = "turns"
    launches = "launches"


class _Pool(StrEnum):
    local = "local"
    ray = "ray"
    slurm = "slurm"


def text(spelling: str, metavar: str, description: str, **settings: Any) -> Any:
    """A flag that takes a value, for an annotation."""
    return typer.Option(spelling, metavar=metavar, help=description, **settings)


def number(spelling: str, description: str, least: int = 1, most: int | None = None) -> Any:
    return text(spelling, "N", description, min=least, max=most)


def switch(spelling: str, description: str) -> Any:
    """A flag that takes no value, for an annotation."""
    return typer.Option(spelling, help=description)


def _time(spelling: str, description: str) -> Any:
    return text(spelling, "TIME", description, parser=_as_usage_error(parse_duration))


def _as_usage_error(parse: Callable[[str], float]) -> Callable[[str], float]:
    def parser(value: str) -> float:
        try:
            return parse(value)
        except TrainpaceError as error:
            raise typer.BadParameter(str(error)) from None

    return parser


def _flag(name: str, kind: Any, info: Any, default: object = None) -> Flag:
    kind = kind | None if default is None else kind
    return Flag(name, Annotated[kind, info], default, sets_option=False)


def _option(name: str, kind: Any, info: Any, default: object = None) -> Flag:
    return _flag(name, kind, info, default)._replace(sets_option=True)


# Where the result goes.
FORMAT = _flag(
    "format",
    FormatName,
    typer.Option("--format", help="By default terminal, or what --output's ending says."),
)
OUTPUT = _option(
    "output", Path, typer.Option("--output", "-o", metavar="FILE", help="Write the result here.")
)
VERBOSE = _flag(
    "verbose", bool, switch("--verbose", "Add the notes on how it was measured."), False
)
RESULT = (FORMAT, OUTPUT)

# The project, and which part of it.
SUITE = _option("suite", Path, text("--suite", "PATH", "By default trainpace.toml."))
STORE = _option(
    "store", str, text("--store", "PATH_OR_URL", "By default TRAINPACE_STORE, or .trainpace/.")
)
PROJECT = (SUITE, STORE)
KEYWORDS = _option(
    "keywords", list[str], text("-k", "TEXT", "Only cases with this in their name. Repeatable.")
)
MACHINE = _option(
    "machine", str, text("--machine", "LABEL", "The machine's name, in place of its hardware."), ""
)

# How it is judged.
TOLERANCE = _option(
    "tolerance",
    float,
    text(
        "--tolerance",
        "PERCENT",
        "The change that matters where the suite sets none. By default 2%.",
        parser=_as_usage_error(parse_tolerance),
    ),
)
ACCEPT = _option(
    "accept",
    list[str],
    text("--accept", "TEXT", "Show, but do not gate, a slowdown in these cases."),
)
STRICT = _option(
    "strict", bool, switch("--strict", "Also fail on inconclusive and missing."), False
)
RULE_OUT = _option(
    "rule_out",
    float,
    text(
        "--rule-out",
        "PERCENT",
        "Also fail unless a worsening beyond this is ruled out.",
        parser=_as_usage_error(parse_rule_out),
    ),
)

# How it is measured.
BUDGET = _option("budget", float, _time("--budget", "Measuring time in all, such as 10m."))
SCHEDULE = _option(
    "schedule",
    _Schedule,
    typer.Option("--schedule", help="Sides take turns, or whole launches alternate."),
    _Schedule.auto,
)
STEADY = _option(
    "steady",
    bool,
    switch("--steady/--no-steady", "Under turns, steady the CPUs, heap and hash seed."),
    True,
)
HOOKS = _option(
    "hooks",
    bool,
    switch("--hooks/--no-hooks", "Time steps from inside the framework, or from the log alone."),
    True,
)
EXPLAIN = _option(
    "explain",
    bool,
    switch(
        "--explain/--no-explain",
        "Profile whatever the verdict, or never. By default a regression is.",
    ),
)
COUNTS = _option(
    "counts",
    bool,
    switch("--counts/--no-counts", "Count operators, syncs and more, in a launch of their own."),
    True,
)
PROFILES = _flag(
    "profiles", Path, text("--profiles", "DIR", "Save each side's profile here, for speedscope.")
)
EXPLAINING = (EXPLAIN, PROFILES)
TWO_SIDES = (BUDGET, TOLERANCE, SCHEDULE, STEADY, HOOKS)
SEED = _option("seed", int, text("--seed", "N", "Repeat the order of launches and each {seed}."))
STEPS = _option("steps", int, number("--steps", "Stop each launch after this step."))
DURATION = _option("duration", float, _time("--duration", "Stop each launch after this long."))
TIMEOUT = _option("timeout", float, _time("--timeout", "Fail a launch after this long."))
LAUNCH_LIMITS = (STEPS, DURATION, TIMEOUT)
PATTERNS = _option(
    "patterns", list[str], text("--pattern", "NAME=REGEX", "Read a metric with this. Repeatable.")
)
SHOW = _option(
    "show", bool, switch("--show", "Add some of the log's lines, and what was read in them."), False
)
BASE_ENV = _option(
    "base_env", Path, text("--base-env", "DIR", "The base's environment, already built.")
)
HEAD_ENV = _option(
    "head_env", Path, text("--head-env", "DIR", "The head's environment, already built.")
)
BASE_WITH = _option(
    "base_with",
    list[str],
    text(
        "--base-with", "SPEC", "Install this requirement over the base's environment. Repeatable."
    ),
)
HEAD_WITH = _option(
    "head_with",
    list[str],
    text(
        "--head-with", "SPEC", "Install this requirement over the head's environment. Repeatable."
    ),
)
PINS = _option(
    "pins",
    bool,
    switch("--pins/--no-pins", "Give each revision its own pins of the packages that differ."),
    True,
)
CACHE_DIR = _option(
    "cache_dir",
    Path,
    text("--cache-dir", "DIR", "For builds and layers. By default .trainpace/cache."),
)

# Where it runs.
ON = _option("on", _Pool, typer.Option("--on", help="Where the jobs run."), _Pool.local)
ADDRESS = _option(
    "address", str, text("--address", "HOST:PORT", "With --on ray, the cluster to use.")
)
POOL = (ON, ADDRESS)
CLUSTER = _option(
    "cluster", Path, text("--cluster", "FILE", "Bring this cloud cluster up, and down again.")
)
CLUSTER_TIME = _flag(
    "time_limit",
    float,
    _time("--cluster-time", "The cluster's time limit. By default 1h more than --budget, or 2h."),
)
IMAGE = _flag("image", str, text("--image", "NAME", "With --cluster, run in this container image."))
CLOUD = (CLUSTER, CLUSTER_TIME, IMAGE)

# Of accept, exclude and rename. The first three are the fields of `Attribution`.
WHY = _flag(
    "why",
    str,
    typer.Option("--why", "--reason", "-m", metavar="TEXT", help="Kept with the record."),
    "",
)
WHO = _flag("who", str, text("--who", "NAME", "By default git's user."))
DRY_RUN = _flag("dry_run", bool, switch("--dry-run", "Show what it would do."), False)
ATTRIBUTION = (WHY, WHO, DRY_RUN)
LIST = _flag("listing", bool, switch("--list", "Show all the records, and change nothing."), False)
UNDO = _flag("undo", str, text("--undo", "ID", "Take a record back, by a further one."))

# Of publish: fields of its `Settings`, and of its `RetryPolicy`.
PUBLISHING = (
    _flag(
        "commit",
        str,
        text("--commit", "HASH", "The measured commit. By default the job's or report's."),
    ),
    _flag(
        "name",
        str,
        text("--name", "TEXT", "Keeps this suite's or job's comment apart from others'."),
        "",
    ),
    _flag(
        "label",
        str,
        text("--label", "TEXT", "The label that accepts a slowdown; '' for none."),
        "accept-slowdown",
    ),
    STRICT,
    _flag(
        "unconfirmed",
        bool,
        switch("--unconfirmed", "Open issues for regressions not measured again, too."),
        False,
    ),
    _flag(
        "dry_run",
        bool,
        switch("--dry-run", "Print the text. Needs no token and no network."),
        False,
    ),
)
RETRYING = (
    _flag("timeout", float, _time("--timeout", "For one request."), "20s"),
    _flag("max_wait", float, _time("--max-wait", "For rate limits and retries, in all."), "5m"),
)

# Those that a command passes on itself, as an argument of its workflow.
Metric = Annotated[str | None, text("--metric", "NAME", "Only this metric.")]
AsOf = Annotated[str | None, text("--as-of", "DATE_OR_COMMIT", "Leave out what came after this.")]
RepoUrl = Annotated[
    str | None,
    text("--repo-url", "URL", "Link commits to this project. By default an http(s) remote."),
]
ReportFile = Annotated[Path, typer.Argument(help="A report saved as JSON; - is standard input.")]
