"""Metrics: what each one is, and the rules that a suite sets for it."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from trainpace.model.units import MIB_PER_STEP, PER_STEP, Quantity, canonical, is_rate

Better = Literal["lower", "higher"]
Summary = Literal["mean", "last", "min", "max"]
# A score says how well the model does, as a loss or an accuracy does.
Kind = Literal["time", "rate", "size", "count", "score"]
# probe: trainpace.probe in the script. hook: the framework's own steps. log: the script's own
# timer. lines: when its lines arrived.
Clock = Literal["probe", "hook", "log", "lines"]

STEP_TIME = "step_time"
DATA_TIME = "data_time"
THROUGHPUT = "throughput"
MEMORY = "memory"
HOST_MEMORY = "host_memory"
GPU_MEMORY = "gpu_memory"
MEMORY_GROWTH = "memory_growth"
COMPILES = "compiles"
STARTUP_MEMORY = "startup_memory"
STARTUP_GPU_MEMORY = "startup_gpu_memory"
CURRENT_DEVICE_MEMORY = "current_device_memory"  # where another GPU is fuller
GPU_UTILISATION = "gpu_utilisation"
STARTUP_TIME = "startup_time"
LOSS = "loss"
# The loss that hooks read, in a run whose log has one too. It has records, but no value.
OBJECTIVE = "objective"
WALL_STEP_TIME = "wall_step_time"
RUN_TIME = "run_time"
UNSTEADIED_STEP_TIME = "unsteadied_step_time"
TRAINER_RATE = "train_samples_per_second"  # Hugging Face Trainer's closing figure
SPEEDUP = "speedup"  # worked out from two cases; it gates where a suite has an entry

# One speed in two units.
SPEEDS = (STEP_TIME, THROUGHPUT)
# Checks on the reported speed: against the wall clock, and against launches that were not steadied.
SPEED_CHECKS = (WALL_STEP_TIME, UNSTEADIED_STEP_TIME)
# These include the warm-up, so they are the speed only where a log has no other. The better first.
FALLBACK_SPEEDS = (TRAINER_RATE, RUN_TIME)
ANY_SPEED = (*SPEEDS, *SPEED_CHECKS, *FALLBACK_SPEEDS)
MEMORIES = (MEMORY, HOST_MEMORY, GPU_MEMORY, MEMORY_GROWTH)

# The documented defaults. Each is a choice of what is worth failing a change for.
DEFAULT_TOLERANCE = 0.02
LOSS_TOLERANCE = 0.001
# Allocators and the page cache move a process's peak by a few percent with no change of need.
HOST_MEMORY_TOLERANCE = 0.10
GROWTH_TOLERANCE = 0.25  # where the base grows already


@dataclass(frozen=True)
class Declaration:
    """What a metric is, and how it is treated where a suite says nothing."""

    kind: Kind | None  # None: none of these, or not known
    unit: str | None  # None: whatever the log says
    better: Better | None
    gate: bool = True
    summary: Summary = "mean"
    clock: Clock | None = None  # that it is usually read off; `Run.clock` knows about one run
    exact: bool = False  # it has no noise, so one launch per side decides it

    @property
    def is_timed(self) -> bool:
        return self.kind in ("time", "rate")


# The metrics that any case may have, in the order in which they are shown.
STANDARD = {
    STEP_TIME: Declaration("time", "s", "lower", clock="log"),
    THROUGHPUT: Declaration("rate", None, "higher", clock="log"),
    WALL_STEP_TIME: Declaration("time", "s", "lower", clock="lines"),
    RUN_TIME: Declaration("time", "s", "lower", clock="lines"),
    DATA_TIME: Declaration("time", "s", "lower", gate=False, clock="log"),
    MEMORY: Declaration("size", "MiB", "lower", summary="max"),
    GPU_MEMORY: Declaration("size", "MiB", "lower", summary="max"),
    HOST_MEMORY: Declaration("size", "MiB", "lower", summary="max"),
    MEMORY_GROWTH: Declaration(None, MIB_PER_STEP, "lower"),
    STARTUP_MEMORY: Declaration("size", "MiB", "lower", gate=False, summary="max"),
    STARTUP_GPU_MEMORY: Declaration("size", "MiB", "lower", gate=False, summary="max"),
    CURRENT_DEVICE_MEMORY: Declaration("size", "MiB", "lower", gate=False, summary="max"),
    GPU_UTILISATION: Declaration(None, "%", "higher", gate=False),
    STARTUP_TIME: Declaration("time", "s", "lower", gate=False, clock="lines"),
    LOSS: Declaration("score", "", "lower", summary="last"),
}
# What hooks count per step. A script may print a figure of its own under one of these names, so
# they are known by their unit too.
COUNTS = {
    name: Declaration(
        "count", MIB_PER_STEP if name == "allocated" else PER_STEP, "lower", exact=True
    )
    for name in ("operators", "flops", "host_syncs", "collectives", COMPILES, "allocated")
}
_OTHERS = {
    UNSTEADIED_STEP_TIME: Declaration("time", "s", "lower", clock="log"),
    TRAINER_RATE: Declaration("rate", None, "higher", clock="log"),
    SPEEDUP: Declaration("rate", "", "higher"),
}


def declaration(name: str, unit: str = "") -> Declaration:
    """What the metric is. For one that nothing declares, it is guessed from the name and unit."""
    if name in COUNTS and COUNTS[name].unit == unit:
        return COUNTS[name]
    return STANDARD.get(name) or _OTHERS.get(name) or _guessed(name, unit)


@dataclass(frozen=True)
class Metric:
    """What a suite says about one metric of one case. None leaves the default."""

    name: str
    pattern: str | None = None  # a regular expression; its first group is the value
    unit: str | None = None  # of values that the log prints bare
    better: Better | None = None
    summary: Summary | None = None
    tolerance: float | None = None
    gate: bool | None = None
    limits: tuple[Quantity, ...] = ()

    @property
    def gates(self) -> bool:
        """Whether an entry with these settings gates. A suite's own metrics do by default."""
        return declaration(self.name).gate if self.gate is None else self.gate

    @property
    def is_guard(self) -> bool:
        """Whether it counts only once it is shown worse, as the suite asks no more of it."""
        if self.name in (HOST_MEMORY, MEMORY_GROWTH):
            return self.tolerance is None and self.gate is None
        return self.name == LOSS and self.tolerance is None

    @property
    def gates_as_count(self) -> bool:
        """Whether a rise of an exact count fails. A limit alone lets it change within that."""
        return self.tolerance is not None or not self.limits if self.gate is None else self.gate

    def count_tolerance(self, general: float | None) -> float:
        """An exact count has no noise to allow for."""
        return (general or 0.0) if self.tolerance is None else self.tolerance

    def tolerance_or(self, general: float | None) -> float:
        """The entry's tolerance; else the command's, which is not meant for the guards."""
        if self.tolerance is not None:
            return self.tolerance
        if self.name == LOSS:
            return LOSS_TOLERANCE
        if self.is_guard:
            own = GROWTH_TOLERANCE if self.name == MEMORY_GROWTH else HOST_MEMORY_TOLERANCE
            return max(own, general or 0.0)
        return DEFAULT_TOLERANCE if general is None else general


# The words that give an undeclared metric away.
_SCORE = r"acc\d*|accuracy|top\d+|prec\d*|recall|f1|auc|bleu|rouge\w*|m?iou|map|psnr|ssim"
_ERROR = r"loss|ppl|perplexity|err|error|wer|cer|rmse|mae|mse|nll"
_RATE = r"throughput|speed|speedup|[iftqw]ps|mfu|t?flops|per (?:s|sec|second)"
_TIME = r"time|latency|duration|cost|elapsed"
_SIZE = r"mem|memory"
_COUNT = r"count|num|number"
_NO_DIRECTION = r"free|available|scale|remaining"


@functools.lru_cache(4096)
def _guessed(name: str, unit: str) -> Declaration:
    """The unit says more than the name. A direction is given only where there is no doubt."""
    words, kept_unit = re.sub(r"[\W_]+", " ", name.lower()), canonical(unit)[0]

    def has(*patterns: str) -> bool:
        return re.search(rf"\b(?:{'|'.join(patterns)})\b", words) is not None

    is_score = has(_SCORE, _ERROR) and not has(_RATE, _TIME, _SIZE)
    signs: dict[Kind, bool] = {
        "time": kept_unit == "s" or (has(_TIME) and not is_rate(unit)),
        "rate": is_rate(unit) or has(_RATE),
        "size": kept_unit == "MiB" or has(_SIZE),
        "score": is_score,
        "count": has(_COUNT),
    }
    kind = next((kind for kind, shown in signs.items() if shown), None)

    higher, lower = has(_SCORE, _RATE), has(_ERROR, _TIME, _SIZE)
    better: Better | None = None if higher == lower else "higher" if higher else "lower"
    if is_rate(unit):
        better = "higher"
    elif has(_NO_DIRECTION):
        better = None
    elif kept_unit in ("s", "MiB"):
        better = "lower"

    summary: Summary = "max" if kept_unit == "MiB" else "last" if is_score else "mean"
    clock: Clock | None = "log" if kind in ("time", "rate") else None
    return Declaration(kind, None, better, summary=summary, clock=clock)
