"""A case, which is one benchmark at one point of its matrix: its size and its command."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from trainpace.model.metric import COUNTS, SPEEDUP, Metric
from trainpace.model.secrets import redact_name

Command = str | tuple[str, ...]  # shell text, or arguments
Topology = tuple[int, int]  # nodes, and devices on each

DEFAULT_TIMEOUT = 1800.0  # seconds; a choice
AS_EDITED = " (as edited)"


@dataclass(frozen=True)
class Case:
    """One benchmark at one point of its matrix, with the rules for its metrics."""

    benchmark: str
    command: Command  # still with its {names}
    params: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    venv: str | None = None  # an environment that is already built
    samples_per_step: float | None = None
    steps: int | None = None
    duration: float | None = None
    timeout: float = DEFAULT_TIMEOUT
    metrics: Mapping[str, Metric] = field(default_factory=dict)  # the suite's entries only
    min_speedup: float | None = None
    own_launcher: bool = False  # it starts once per node, and makes its own ranks
    throughput_scope: Literal["device", "total"] | None = None  # whose rate the script prints
    hooks: bool = True  # False: it is timed from its log alone
    edited: bool = False  # the head's version, measured beside the base's of the same name

    @property
    def nodes(self) -> int:
        return _counts(self.params)[0]

    @property
    def devices(self) -> int:
        """On each node."""
        return _counts(self.params)[1]

    @property
    def sizes(self) -> dict[str, str]:
        return sizes_of(self.params)

    @property
    def counts_devices(self) -> bool:
        """Whether its matrix says how many devices it has. If not, it has a machine's CPUs."""
        return "devices" in self.params or _topology_axis(self.params) is not None

    @property
    def is_distributed(self) -> bool:
        """Whether it is told its rank, as it is even with one device, to run the same code."""
        return self.counts_devices or "nodes" in self.params

    @property
    def avoids_gpus(self) -> bool:
        return self.env.get("CUDA_VISIBLE_DEVICES") in ("", "-1")

    @property
    def name(self) -> str:
        return case_name(self.benchmark, self.params) + (AS_EDITED if self.edited else "")

    @property
    def counts(self) -> list[str]:
        """The exact counts that the suite names."""
        return [name for name in COUNTS if name in self.metrics and not self.metrics[name].pattern]

    @property
    def path_words(self) -> list[str]:
        """The parts of its command that could name a file."""
        return re.findall(r"[\w./-]+", command_text(self.command))

    def metric(self, name: str) -> Metric:
        return self.metrics.get(name, Metric(name))


def command_text(command: Command) -> str:
    """To read or to search. Arguments are not quoted, so it is not to be run."""
    return command if isinstance(command, str) else " ".join(command)


def case_name(benchmark: str, params: Mapping[str, str]) -> str:
    pairs = ",".join(f"{key}={params[key]}" for key in sorted(params))
    return redact_name(f"{benchmark}[{pairs}]" if pairs else benchmark)


def _counts(params: Mapping[str, str]) -> tuple[int, int]:
    return _topology_axis(params) or (int(params.get("nodes", 1)), int(params.get("devices", 1)))


def sizes_of(params: Mapping[str, str]) -> dict[str, str]:
    """The {names} that say how large a job is."""
    nodes, devices = _counts(params)
    return {"nodes": str(nodes), "devices": str(devices), "world_size": str(nodes * devices)}


def _topology_axis(params: Mapping[str, str]) -> tuple[int, int] | None:
    return parse_topology(params["topology"]) if "topology" in params else None


# How many nodes a job runs on, and how many devices each has, as teams write it.

_COUNT = r"([1-9]\d{0,5})"
# OneFlow's `4n8g` counts the devices of one node; Paddle's `N4C32` counts them all.
_LABEL = re.compile(
    rf"(?<![a-z0-9])(?:{_COUNT}n{_COUNT}g|n{_COUNT}c{_COUNT})(?![a-z0-9])", re.IGNORECASE
)
_AXIS = re.compile(rf"(?<=[\[,])(nodes|devices)={_COUNT}(?=[,\]])")


def parse_topology(text: str) -> Topology | None:
    """From `4n8g` or `N4C32`, alone or within a name, or from a case's `nodes` and `devices`.

    None where the text has none, has two that disagree, or has cards that do not divide by nodes.
    """
    if axes := dict(_AXIS.findall(text)):
        return int(axes.get("nodes", 1)), int(axes.get("devices", 1))
    topologies = {_of_label(match) for match in _LABEL.finditer(text)}
    return topologies.pop() if len(topologies) == 1 else None


def topology_label(topology: Topology) -> str:
    return f"{topology[0]}n{topology[1]}g"


def without_topology(name: str) -> str:
    """What the cases of one scaling curve have in common: the name, less where it ran."""
    if _AXIS.search(name):
        benchmark, _, pairs = name.removesuffix("]").partition("[")
        rest = [pair for pair in pairs.split(",") if not _AXIS.search(f"[{pair}]")]
        return f"{benchmark}[{','.join(rest)}]" if rest else benchmark
    # A label takes along its axis, or the separator before it, or else the one after it.
    label = _LABEL.pattern
    pattern = rf"\[\w+={label}\]|,\w+={label}(?=[,\]])|\w+={label},|[-_./ ]{label}|{label}[-_./ ]?"
    return re.sub(pattern, "", name, flags=re.IGNORECASE)


def topology_of(case: Case) -> Topology:
    """A case that starts its own ranks may say how many in its name alone."""
    return parse_topology(case.name) or (case.nodes, case.devices)


def fewest_first(names: Iterable[str]) -> list[str]:
    """The names that have a topology, by devices in all and then by nodes."""
    sizes = {name: topology for name in names if (topology := parse_topology(name))}
    return sorted(sizes, key=lambda name: (math.prod(sizes[name]), sizes[name]))


def baselines_of(names: Iterable[str]) -> dict[str, str]:
    """For each case that has a speed-up, the smallest of those that differ from it only in size."""
    smallest: dict[str, str] = {}
    baselines = {
        name: smallest.setdefault(without_topology(name), name) for name in fewest_first(names)
    }
    return {name: baseline for name, baseline in baselines.items() if name != baseline}


def speedup_entry(case: Case) -> Metric | None:
    """The suite's rules for the case's speed-up. An entry with a pattern is the script's own."""
    entry = case.metrics.get(SPEEDUP)
    return entry if entry and not entry.pattern and parse_topology(case.name) else None


def _of_label(match: re.Match[str]) -> Topology | None:
    if match[1]:
        return int(match[1]), int(match[2])
    nodes, cards = int(match[3]), int(match[4])
    return None if cards % nodes else (nodes, cards // nodes)


# The {names} in a command, and filling them in so that a value is never shell text.

LAUNCH_NAMES = ("seed", "output", "port")
# Known to a case with a `nodes`, `devices` or `topology` axis.
RANK_NAMES = (
    *("nodes", "devices", "world_size", "master_addr", "master_port"),
    *("node_rank", "rank", "local_rank"),
)

_NAME = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")
_INERT = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_REFERENCE = {"": '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'"}


def names_in(text: str) -> list[str]:
    return _NAME.findall(text)


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace the known names. Any other braces, such as JSON or ${VAR}, pass through."""
    return _NAME.sub(lambda match: values.get(match[1], match[0]), text)


def fill_command(command: Command, values: Mapping[str, str]) -> tuple[Command, dict[str, str]]:
    """The command, and variables that it needs.

    In shell text, a value with any character that a shell treats specially is passed in a
    variable. The shell never parses what a variable expands to, so even where the quoting around
    a name is misjudged, the value cannot run.
    """
    if not isinstance(command, str):
        return tuple(fill(argument, values) for argument in command), {}
    variables: dict[str, str] = {}

    def replacement(match: re.Match[str]) -> str:
        value = values.get(match[1])
        if value is None:
            return match[0]
        if _INERT.fullmatch(value):
            return value
        variable = f"TRAINPACE_VALUE_{len(variables)}"
        variables[variable] = value
        return _REFERENCE[_open_quote(command[: match.start()])] % variable

    return _NAME.sub(replacement, command), variables


def _open_quote(text: str) -> str:
    """The quote that is still open at the end of this shell text, if any."""
    quote, escaped = "", False
    for character in text:
        if escaped:
            escaped = False
        elif character == "\\" and quote != "'":
            escaped = True
        elif character in "'\"" and quote in ("", character):
            quote = "" if quote else character
    return quote
