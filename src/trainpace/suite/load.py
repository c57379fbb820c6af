"""Reads trainpace.toml: its keys, what to say of a mistake, and each benchmark's cases."""

import difflib
import itertools
import json
import math
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError
from pydantic_core import ErrorDetails

from trainpace.logs.decoding import encoding_of
from trainpace.model.case import (
    DEFAULT_TIMEOUT,
    LAUNCH_NAMES,
    RANK_NAMES,
    Case,
    Command,
    baselines_of,
    fill,
    names_in,
    parse_topology,
    sizes_of,
)
from trainpace.model.errors import TrainpaceError, did_you_mean
from trainpace.model.metric import (
    COUNTS,
    STANDARD,
    THROUGHPUT,
    Better,
    Metric,
    Summary,
    declaration,
)
from trainpace.model.units import (
    Quantity,
    convert,
    is_rate,
    parse_duration,
    parse_quantity,
    parse_tolerance,
)

# The keys of trainpace.toml, what each may hold, and what to say of a mistake.


def _text(value: Any) -> str:
    """A TOML scalar as a command or a case's name spells it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and "\0" in value:
        raise ValueError("cannot hold a NUL character")
    if isinstance(value, str | int | float):
        return str(value)
    raise ValueError("must be text, a number, true or false")


def _parsed(parse: Callable[[str], object]) -> PlainValidator:
    def validate(value: Any) -> object:
        try:
            return parse(_text(value))
        except TrainpaceError as error:
            raise ValueError(str(error)) from None

    return PlainValidator(validate)


def _command(value: Any) -> Command:
    if isinstance(value, str) and value.strip():
        return _text(value)
    if isinstance(value, list) and value:
        return tuple(map(_text, value))
    raise ValueError('must be a command like "python train.py", or a list of arguments')


def _pattern(value: Any) -> str:
    try:
        re.compile(_text(value))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"is not a regular expression ({error}); try one like 'top1: (\\S+)'"
        ) from None
    return _text(value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_choices(value: Any) -> list[Any]:
    return [item if isinstance(item, dict) else {"value": item} for item in _as_list(value)]


Text = Annotated[str, PlainValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]
Seconds = Annotated[float, _parsed(parse_duration)]
CommandKey = Annotated[Command, PlainValidator(_command)]
Where = dict[str, Texts]  # matrix values, one or several for each axis


class TomlTable(BaseModel):
    """A table of the file. It takes no unknown key, and no value of another type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Choice(TomlTable):
    """A value for the cases that match `when`; for all of them if it is empty."""

    when: Where = {}


class LimitChoice(Choice):
    """An entry of a metric's `limit`."""

    value: Annotated[Quantity, _parsed(parse_quantity)]


class SpeedupChoice(Choice):
    """An entry of `min_speedup`."""

    value: float = Field(gt=0)


class VenvChoice(Choice):
    """An entry of `venv`."""

    value: Text


class MetricTable(TomlTable):
    """[benchmark.NAME.metric.METRIC]"""

    pattern: Annotated[str, PlainValidator(_pattern)] | None = None
    unit: str | None = None
    better: Better | None = None
    summary: Summary | None = None
    tolerance: Annotated[float, _parsed(parse_tolerance)] | None = None
    gate: bool | None = None
    scope: Literal["device", "total"] | None = None
    limit: Annotated[list[LimitChoice], BeforeValidator(_as_choices)] = []


class BenchmarkTable(TomlTable):
    """[benchmark.NAME]"""

    command: CommandKey
    matrix: dict[str, Annotated[Texts, Field(min_length=1)]] = {}
    exclude: Annotated[list[Where], BeforeValidator(_as_list)] = []
    env: dict[str, Text] = {}
    venv: Annotated[list[VenvChoice], BeforeValidator(_as_choices)] = []
    samples_per_step: Text | None = None
    steps: Text | None = None
    duration: Seconds | None = None
    timeout: Seconds | None = None
    launcher: Literal["none"] | None = None
    hooks: bool = True
    min_speedup: Annotated[list[SpeedupChoice], BeforeValidator(_as_choices)] = []
    metric: dict[str, MetricTable] = {}


class SuiteTable(TomlTable):
    """The whole file."""

    setup: CommandKey | None = None
    setup_inputs: Texts = []
    link: Texts = []
    env: dict[str, Text] = {}
    benchmark: dict[str, BenchmarkTable] = {}


Key = Sequence[str | int]  # the way to a value, from the top of the file

_MAX_SHOWN = 10  # mistakes in one message, to fit a screen
_HOMES: dict[type[TomlTable], str] = {
    SuiteTable: "at the top of the file, before any table",
    BenchmarkTable: "under [benchmark.NAME]",
    MetricTable: "under [benchmark.NAME.metric.METRIC]",
}
# What people call a key when they have not looked it up.
_OTHER_NAMES = {
    "cmd": "command",
    "run": "command",
    "script": "command",
    "environment": "env",
    "threshold": "tolerance",
    "regex": "pattern",
    "direction": "better",
    "build": "setup",
    "batch_size": "samples_per_step",
}
_EXPECTED = {
    "dict_type": "a table, like { key = value }",
    "model_type": "a table, like [benchmark.NAME] or [benchmark.NAME.metric.METRIC]",
    "bool_type": "true or false, without quotes",
    "float_type": "a number, without quotes",
    "string_type": "text in quotes",
    "too_short": "a list with at least one value",
}


class SuiteError(Exception):
    """A mistake that the types above cannot show. Whoever catches it adds the file's name."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(f"{_spelled(key)}: {problem}")


def describe_mistakes(file: str, error: ValidationError) -> str:
    """A line for each, with the key and what to write instead."""
    # A misspelt key is also a missing one; the misspelling is the news.
    mistakes = sorted(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
    lines = [
        f"{file}: {_spelled(mistake['loc'])}: {_problem(mistake)}"
        for mistake in mistakes[:_MAX_SHOWN]
    ]
    if len(mistakes) > _MAX_SHOWN:
        lines.append(f"and {len(mistakes) - _MAX_SHOWN} more mistakes")
    return "\n".join(lines)


def _spelled(key: Key) -> str:
    return ".".join(
        part if re.fullmatch(r"[\w-]+", part) else json.dumps(part)
        for part in key
        if isinstance(part, str)
    )


def _problem(error: ErrorDetails) -> str:
    kind, key = error["type"], error["loc"]
    if kind == "extra_forbidden":
        return f"unknown key. {_advice(str(key[-1]), _table_at(key[:-1]))}"
    if kind == "missing":
        example = '"python train.py"' if key[-1] == "command" else "..."
        return f"is missing; add {key[-1]} = {example}"
    if kind == "literal_error":
        choices = re.findall(r"'(\w+)'", error["msg"])
        return f"cannot be {error['input']!r}. {did_you_mean(str(error['input']), choices)}"
    if kind in _EXPECTED:
        return f"must be {_EXPECTED[kind]}"
    return error["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _table_at(key: Key) -> type[TomlTable]:
    if key and isinstance(key[-1], int):
        return LimitChoice
    if not key:
        return SuiteTable
    return BenchmarkTable if len(key) == 2 else MetricTable


def _advice(word: str, table: type[TomlTable]) -> str:
    meant = _OTHER_NAMES.get(word, word)
    if meant not in table.model_fields:
        for other, home in _HOMES.items():
            if meant in other.model_fields and not difflib.get_close_matches(
                meant, table.model_fields, cutoff=0.8
            ):
                return f"'{meant}' belongs {home}."
    return did_you_mean(meant, table.model_fields)


# Reads trainpace.toml, and expands each benchmark into its cases.

FILE_NAME = "trainpace.toml"
# These bounds are far above any real suite. They turn a slip into a message, not a long wait.
_MAX_BYTES = 1 << 20
_MAX_CASES = 10_000
_MAX_SIZES = {"nodes": 1024, "devices": 128}

_LIKE_A_TOPOLOGY = re.compile(r"\d+n\d+|n\d+c", re.IGNORECASE)
_TOPOLOGY = re.compile(r"\d+n\d+g|n\d+c\d+", re.IGNORECASE)

C = TypeVar("C", bound=Choice)
Params = Mapping[str, str]  # one case's value on each axis


@dataclass(frozen=True)
class Suite:
    """A suite file's cases, and how to build the code that they run."""

    cases: tuple[Case, ...]
    setup: Command | None = None
    setup_inputs: tuple[str, ...] = ()
    link: tuple[str, ...] = ()
    matrices: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict)  # by benchmark

    @property
    def speedup_baselines(self) -> dict[str, str]:
        """For each case that has a speed-up, the name of the case that it is over."""
        return baselines_of(case.name for case in self.cases)


def load_suite(path: Path) -> Suite:
    try:
        with path.open("rb") as file:
            return parse_suite(file.read(_MAX_BYTES + 1), str(path))
    except FileNotFoundError:
        raise TrainpaceError(
            f"there is no suite at {path}; write one with: trainpace init -- python train.py"
        ) from None
    except OSError as error:
        raise TrainpaceError(f"cannot read {path}: {error.strerror}") from None


def parse_suite(data: bytes, file: str = FILE_NAME) -> Suite:
    if len(data) > _MAX_BYTES:
        raise TrainpaceError(f"{file} is over {_MAX_BYTES >> 20} MiB, the most for a suite")
    text = _decoded(data, file)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TrainpaceError(f"{file} is not valid TOML: {error}{_hint(text, error)}") from None
    try:
        return _suite(SuiteTable.model_validate(document))
    except ValidationError as error:
        raise TrainpaceError(describe_mistakes(file, error)) from None
    except SuiteError as error:
        raise TrainpaceError(f"{file}: {error}") from None


def _hint(text: str, error: Exception) -> str:
    """What editors and web pages put in a file looks right on the screen, so it has to be named."""
    place = re.search(r"at line (\d+)", str(error))
    line = "".join(text.split("\n")[int(place[1]) - 1 : int(place[1])]) if place else ""
    if odd := re.search("[\u00a0\u200b\u202f\u3000\u2018\u2019\u201c\u201d]", line):
        return f"; that line has a {unicodedata.name(odd[0]).lower()}, so type it again"
    return "; write a pattern or a path in 'single quotes'" if "\\" in f"{error}{line}" else ""


def _decoded(data: bytes, file: str) -> str:
    """Editors on Windows add a byte order mark, or save UTF-16."""
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding_of(data, code_page=False)))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise TrainpaceError(f"{file}: line {line} is not UTF-8; save the file as UTF-8") from None


def _suite(table: SuiteTable) -> Suite:
    if not table.benchmark:
        raise SuiteError(["benchmark"], 'is missing; add [benchmark.NAME] with command = "..."')
    cases: list[Case] = []
    for name, benchmark in table.benchmark.items():
        cases += _expand(name, benchmark, table.env)
        if len(cases) > _MAX_CASES:
            raise SuiteError(["benchmark", name], f"takes the suite past {_MAX_CASES:,} cases")
    name, count = Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise SuiteError(["benchmark"], f"two cases are named {name}; rename one")
    if table.setup_inputs and not table.setup:
        raise SuiteError(["setup_inputs"], "has no use without setup")
    return Suite(
        tuple(cases),
        table.setup,
        _paths("setup_inputs", table.setup_inputs),
        _paths("link", table.link),
        {name: benchmark.matrix for name, benchmark in table.benchmark.items()},
    )


def _paths(key: str, texts: list[str]) -> tuple[str, ...]:
    paths = [PurePosixPath(text.replace("\\", "/")) for text in texts]
    for path in paths:
        if path.is_absolute() or {"..", ".git"} & set(path.parts) or not path.parts:
            raise SuiteError([key], f"'{path}' must be a path inside the project, such as \"data\"")
    return tuple(map(str, paths))


def _expand(name: str, table: BenchmarkTable, shared_env: Mapping[str, str]) -> Iterator[Case]:
    key, env = ("benchmark", name), {**shared_env, **table.env}
    _check_matrix(key, table)
    _check_names(key, table, env)
    for metric, entry in table.metric.items():
        _check_metric((*key, "metric", metric), metric, entry)
    combinations = itertools.product(*table.matrix.values())
    points = (dict(zip(table.matrix, values, strict=True)) for values in combinations)
    kept = [point for point in points if not any(_matches(where, point) for where in table.exclude)]
    if not kept:
        raise SuiteError((*key, "exclude"), "leaves no case; remove an exclusion")
    timeout = table.timeout or DEFAULT_TIMEOUT + (table.duration or 0)
    if table.duration and table.duration >= timeout:
        raise SuiteError((*key, "timeout"), "must be longer than duration")
    rate = table.metric.get(THROUGHPUT)
    for params in kept:
        venv = _most_specific(table.venv, params)
        speedup = _most_specific(table.min_speedup, params)
        steps = _positive((*key, "steps"), table.steps, params)
        if steps and steps != int(steps):
            raise SuiteError((*key, "steps"), "must be a whole number")
        samples = _positive((*key, "samples_per_step"), table.samples_per_step, params)
        metrics = {metric: _metric(metric, entry, params) for metric, entry in table.metric.items()}
        yield Case(
            benchmark=name,
            command=table.command,
            params=params,
            env=env,
            venv=fill(venv.value, params) if venv else None,
            samples_per_step=samples,
            steps=int(steps) if steps else None,
            duration=table.duration,
            timeout=timeout,
            metrics=metrics,
            min_speedup=speedup.value if speedup else None,
            own_launcher=table.launcher == "none",
            throughput_scope=rate.scope if rate else None,
            hooks=table.hooks,
        )


def _metric(name: str, entry: MetricTable, params: Params) -> Metric:
    return Metric(
        name,
        entry.pattern,
        entry.unit,
        entry.better or declaration(name, entry.unit or "").better,
        entry.summary,
        entry.tolerance,
        entry.gate,
        tuple(limit.value for limit in entry.limit if _matches(limit.when, params)),
    )


def _matches(where: Where, params: Params) -> bool:
    return all(params[axis] in values for axis, values in where.items())


def _most_specific(choices: Sequence[C], params: Params) -> C | None:
    matching = [choice for choice in choices if _matches(choice.when, params)]
    return max(matching, key=lambda choice: len(choice.when), default=None)


def _positive(key: Key, text: str | None, params: Params) -> float | None:
    """A number, an axis, or a product or quotient of them: "{batch} * 1024"."""
    if text is None:
        return None
    filled = fill(text, {**sizes_of(params), **params})
    if unknown := names_in(filled):
        raise SuiteError(
            key, f"'{unknown[0]}' is not in the matrix. {did_you_mean(unknown[0], params)}"
        )
    try:
        number = 1.0
        for sign, factor in re.findall(r"([*/])([^*/]*)", f"*{filled}"):
            number = number * float(factor) if sign == "*" else number / float(factor)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not 0 < number < math.inf:
        raise SuiteError(key, f"'{filled}' must be a positive number, such as 200 or \"{{batch}}\"")
    return number


def _check_matrix(key: Key, table: BenchmarkTable) -> None:
    count = math.prod(map(len, table.matrix.values()))
    if count > _MAX_CASES:
        raise SuiteError((*key, "matrix"), f"makes {count:,} cases; the most is {_MAX_CASES:,}")
    for axis, values in table.matrix.items():
        _check_axis((*key, "matrix", axis), axis, values)
    # With values such as "ring" and "tree" it is an axis like any other.
    if any(map(_LIKE_A_TOPOLOGY.search, table.matrix.get("topology", ()))):
        _check_topologies((*key, "matrix", "topology"), table.matrix)
    conditions = [
        *((("exclude",), where) for where in table.exclude),
        *((("venv", "when"), choice.when) for choice in table.venv),
        *((("min_speedup", "when"), choice.when) for choice in table.min_speedup),
        *(
            (("metric", name, "limit", "when"), choice.when)
            for name, entry in table.metric.items()
            for choice in entry.limit
        ),
    ]
    for place, where in conditions:
        for axis, values in where.items():
            if axis not in table.matrix:
                advice = did_you_mean(axis, table.matrix)
                raise SuiteError((*key, *place, axis), f"is not in the matrix. {advice}")
            for value in set(values) - set(table.matrix[axis]):
                advice = did_you_mean(value, table.matrix[axis])
                raise SuiteError(
                    (*key, *place, axis), f"the matrix has no value '{value}'. {advice}"
                )


def _check_axis(key: Key, axis: str, values: list[str]) -> None:
    if axis in ("output", "port") or names_in(f"{{{axis}}}") != [axis]:
        raise SuiteError(key, "cannot be an axis; use another name, of letters, digits and _")
    if len(set(values)) < len(values):
        raise SuiteError(key, "lists a value twice")
    if most := _MAX_SIZES.get(axis):
        for value in values:
            if not re.fullmatch(r"[1-9][0-9]{0,5}", value) or int(value) > most:
                raise SuiteError(
                    key,
                    f"counts {axis}, so '{value}' must be a whole number from 1 to {most:,}; "
                    "for anything else, give the axis another name",
                )


def _check_topologies(key: Key, matrix: Mapping[str, list[str]]) -> None:
    if both := _MAX_SIZES.keys() & matrix.keys():
        raise SuiteError(key, f"gives the nodes and the devices; remove the axis '{min(both)}'")
    for value in matrix["topology"]:
        sizes = parse_topology(value) if _TOPOLOGY.fullmatch(value) else None
        if sizes is None:
            raise SuiteError(
                key,
                f"'{value}' must be like 4n8g (4 nodes with 8 devices each) or N4C32 "
                "(4 nodes with 32 in all, the same number on each)",
            )
        for (axis, most), count in zip(_MAX_SIZES.items(), sizes, strict=True):
            if count > most:
                raise SuiteError(key, f"'{value}' has {count:,} {axis}; the most is {most:,}")


def _check_names(key: Key, table: BenchmarkTable, env: Mapping[str, str]) -> None:
    """Unknown {names} pass through, unless one looks like a slip for an axis that is unused."""
    command = [table.command] if isinstance(table.command, str) else table.command
    for variable in env:
        if not re.fullmatch(r"[^=\0]+", variable):
            raise SuiteError((*key, "env", variable), "is not a name for a variable")
    used = {name for text in (*command, *env.values()) for name in names_in(text)}
    unused = [axis for axis in table.matrix if axis not in used]
    for name in sorted(used - {*table.matrix, *LAUNCH_NAMES, *RANK_NAMES}):
        if near := difflib.get_close_matches(name, unused, n=1):
            problem = f"{{{name}}} is not in the matrix. Did you mean {{{near[0]}}}?"
            raise SuiteError((*key, "command"), problem)


def _check_metric(key: Key, name: str, entry: MetricTable) -> None:
    standard = STANDARD.get(name)
    if entry.scope and name != THROUGHPUT:
        raise SuiteError((*key, "scope"), f"is only for {THROUGHPUT}; remove this key")
    if not (standard or entry.pattern or name in COUNTS):
        near = difflib.get_close_matches(name.lower(), [*STANDARD, *COUNTS], n=1, cutoff=0.85)
        if near and not entry.better:
            raise SuiteError(key, f"is not a standard metric. Did you mean '{near[0]}'?")
    if standard and entry.better not in (None, standard.better) and name != "loss":
        raise SuiteError(
            (*key, "better"), f"for {name}, {standard.better} is better; remove this key"
        )
    undirected = not (entry.better or declaration(name, entry.unit or "").better)
    if name in COUNTS and not (entry.pattern or entry.unit) and (undirected or name != "flops"):
        standard, undirected = COUNTS[name], False
    if undirected and (entry.gate is not False or entry.limit):
        raise SuiteError((*key, "better"), 'is missing; add better = "lower" or better = "higher"')
    unit = (standard and standard.unit) or entry.unit
    for limit in (choice.value for choice in entry.limit):
        if standard and standard.unit is None and limit.unit and not is_rate(limit.unit):
            raise SuiteError((*key, "limit"), f"'{limit}' is not a rate, such as '900 samples/s'")
        try:
            convert(limit.value, limit.unit or unit or "", unit or limit.unit)
        except TrainpaceError as error:
            raise SuiteError((*key, "limit"), f"{error}, the unit of {name}") from None
