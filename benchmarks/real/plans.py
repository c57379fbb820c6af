"""The comparisons that each command makes, in the order in which they are made."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from installations import HERE

KINDS = ("compute", "sleep", "stall", "busy-loader", "waiting-loader")
LAUNCHERS = ("torchrun", "trainpace")
SAME, SLOWER = "identical", "4% slower"  # the cases of `small`
# One for each framework, and for each way in which PyTorch is driven.
FRAMEWORK_SCRIPTS = (
    *("epoch_train.py", "keras_train.py", "hf_train.py"),
    *("jax_train.py", "lit_train.py", "ddp_train.py"),
)
BESIDE = " beside the neighbour"

_TRAIN = "train.py --optimizer --steps 5000"  # as long as the stock scripts, so it is cut short
_TORCHRUN = "torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
_EXTRA = '"--extra", type=float, default='


@dataclass(frozen=True)
class Trial:
    """One comparison: the files of its base, and those that its head changes."""

    case: str
    files: dict[str, str]
    edits: dict[str, str]
    repeat: int = 0
    has_environments: bool = False  # its sides differ in their packages
    has_neighbour: bool = False
    flags: tuple[str, ...] = ()
    cause: str | None = None  # a regular expression that its true cause matches


def listed(folder: str) -> list[dict]:
    return json.loads((HERE / folder / "cases.json").read_text())


def regressions(repeats: int) -> Iterator[Trial]:
    trials = list(map(_stock, listed("stock")))
    for case in listed("regressions"):
        script = case["script"]
        files = {script: (HERE / "regressions" / script).read_text()} | _suite(f"python {script}")
        base, head = ({"requirements.txt": "\n".join(case[side])} for side in ("base", "head"))
        trials.append(Trial(script, files | base, head, has_environments=True))
    return _repeated(trials, repeats)


def small(repeats: int) -> Iterator[Trial]:
    command = f"python {_TRAIN}"
    return _repeated([_extra(SAME, command, 0.0), _extra(SLOWER, command, 0.04)], repeats)


def identical(repeats: int) -> Iterator[Trial]:
    stock = {case["script"]: _stock(case) for case in listed("stock")}
    trials = []
    for script in FRAMEWORK_SCRIPTS:
        alone = replace(stock[script], edits={"NOTES.md": "The code is as it was.\n"})
        trials += [alone, replace(alone, case=script + BESIDE, has_neighbour=True)]
    return _repeated(trials, repeats)


def kinds(repeats: int) -> Iterator[Trial]:
    trials = [_extra(kind, f"python {_TRAIN} --kind {kind}", 0.10) for kind in KINDS]
    trials += [
        _extra("torchrun", f"{_TORCHRUN} {_TRAIN} --ranks", 0.25),
        _extra("trainpace", f"python {_TRAIN} --ranks", 0.25, "matrix = { devices = [2] }\n"),
    ]
    return _repeated(trials, repeats)


def causes(repeats: int) -> Iterator[Trial]:
    """A library's slowdown may not show on this processor, so those are run with --explain."""
    known = true_causes()
    for trial in regressions(repeats):
        if trial.case in known:
            flags = ("--explain",) * trial.has_environments
            yield replace(trial, cause=known[trial.case], flags=flags)


def quiet(repeats: int) -> Iterator[Trial]:
    """A small budget, since the verdict is not what is asked."""
    same = {"NOTES.md": "The code is as it was.\n"}
    flags = ("--explain", "--budget", "20s")
    trials = [replace(_stock(case), edits=same, flags=flags) for case in listed("stock")]
    return _repeated(trials, repeats)


def true_causes() -> dict[str, str]:
    cases = (*listed("stock"), *listed("regressions"))
    return {case["script"]: case["cause"] for case in cases if "cause" in case}


PLANS = {plan.__name__: plan for plan in (regressions, small, identical, kinds, causes, quiet)}


def _repeated(trials: list[Trial], repeats: int) -> Iterator[Trial]:
    """Every case comes before any is repeated, so that a run that is stopped early is balanced."""
    return (replace(trial, repeat=repeat) for repeat in range(repeats) for trial in trials)


def _suite(command: str, more: str = "") -> dict[str, str]:
    return {"trainpace.toml": f"[benchmark.train]\ncommand = {json.dumps(command)}\n{more}"}


def _stock(case: dict) -> Trial:
    script = case["script"]
    files = {name: (HERE / "stock" / name).read_text() for name in (script, "common.py")}
    edits = {script: _edited(files[script], *case["replace"])}
    return Trial(script, files | _suite(case["command"]), edits)


def _extra(case: str, command: str, extra: float, more: str = "") -> Trial:
    script = (HERE.parent / "verdicts/train.py").read_text()
    edits = {"train.py": _edited(script, f"{_EXTRA}0.0,", f"{_EXTRA}{extra:.2f},")}
    return Trial(case, {"train.py": script} | _suite(command, more), edits)


def _edited(text: str, old: str, new: str) -> str:
    if text.count(old) != 1:
        raise ValueError(f"the script has {old!r} {text.count(old)} times, and not once")
    return text.replace(old, new)
