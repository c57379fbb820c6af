"""Checks NVML, memory, hooks, turns and profiles on a real GPU, with pass or fail for each figure.

    python benchmarks/gpu

It needs trainpace and PyTorch in this Python, no network, and a GPU on which nothing else runs.
With no GPU it makes the checks that a CPU can, and names the others. It exits with 1 if any fails.
"""

import argparse
import functools
import json
import math
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from trainpace.execute.gpu import Gpus
from trainpace.model.metric import (
    GPU_MEMORY,
    HOST_MEMORY,
    LOSS,
    MEMORY,
    MEMORY_GROWTH,
    OBJECTIVE,
    STEP_TIME,
)
from trainpace.model.run import Run, Series
from trainpace.store.database import Location
from trainpace.store.store import Store

JOB = Path(__file__).resolve().with_name("job.py")
STEPS = 100
BALLAST_MIB = 512
# The rest are choices.
MAX_CONTEXT_MIB = 2048  # that NVML may count beyond PyTorch's allocator: the context and libraries
MEMORY_MARGIN = 0.05
LOSS_MARGIN = 1e-6  # the job prints eight decimals
CLOCK_MARGIN = 0.2  # between trainpace's step time and the job's own, which has more of the warm-up
CHANGE_MARGIN = 0.03
CAUSE_MARGIN = 0.3
SAMPLED = "--host-ms 30"  # so that the job lasts long enough for its memory to be sampled

Outcome = tuple[bool, str]  # whether a check passed, and its figures


class Unmeasured(Exception):
    """A launch failed, or lacks what a check is about."""


def job(arguments: str) -> str:
    return f"{shlex.join([sys.executable, str(JOB)])} {arguments}"


def execute(command: list[str], folder: str, exit_codes: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode not in exit_codes:
        ending = " ".join((done.stdout + done.stderr).split())[-400:]
        raise Unmeasured(f"exit code {done.returncode}: {ending}")
    return done.stdout


def trainpace(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "trainpace", *arguments, "--store", "store", "--format", "json"]


@functools.cache
def alone(arguments: str = "") -> dict:
    """What the job says of itself without trainpace."""
    with tempfile.TemporaryDirectory() as folder:
        execute(shlex.split(job(f"--steps {STEPS} --facts facts {arguments}")), folder)
        return json.loads(Path(folder, "facts").read_text())


@functools.cache
def watched(arguments: str = "") -> tuple[Run, dict]:
    """The run that `trainpace run` stores, and what the job says of itself."""
    with tempfile.TemporaryDirectory() as folder:
        command = job(f"--steps {STEPS} --facts facts {arguments}")
        # With a duration that it does not reach, the job is not cut short once it is steady.
        suite = f'[benchmark.job]\ncommand = {json.dumps(command)}\nduration = "20m"\n'
        Path(folder, "trainpace.toml").write_text(suite)
        execute(trainpace("run"), folder, (0, 1))
        (stored,) = Store(Location.of(f"{folder}/store")).entries()
        if stored.run.status != "ok":
            raise Unmeasured(stored.run.failure_text)
        return stored.run, json.loads(Path(folder, "facts").read_text())


@functools.cache
def compared(base: str, head: str, budget: str, flags: str = "", metric: str = STEP_TIME) -> dict:
    """The result for that metric."""
    commands = [job(f"--large --steps 100000 {arguments}") for arguments in (base, head)]
    arguments = ["--command", commands[0], "--command", commands[1], "--budget", budget]
    with tempfile.TemporaryDirectory() as folder:
        command = trainpace("compare", *arguments, *flags.split())
        results = json.loads(execute(command, folder, (0, 1)))["results"]
    result = next((r for r in results if r["metric"] == metric and r["head"] is not None), None)
    if result is None:
        raise Unmeasured(f"no {metric}; {results[0]['verdict']}: {results[0]['cause']}")
    return result


def series(run: Run, metric: str) -> Series:
    if metric not in run.metrics:
        raise Unmeasured("; ".join([f"the run has no {metric}", *run.warnings]))
    return run.metrics[metric]


# NVML and memory.


def devices() -> Outcome:
    gpus, name = Gpus(), alone()["device"]
    return name in gpus.names, f"NVML: {gpus.names}, driver {gpus.driver}; PyTorch: {name}"


def memory_by_process() -> Outcome:
    run, facts = watched(f"{SAMPLED} --ballast {BALLAST_MIB}")
    ours, theirs = series(run, GPU_MEMORY).value, facts["reserved"]
    figures = f"gpu_memory {ours:.0f} MiB; PyTorch reserved {theirs:.0f} MiB"
    return theirs <= ours <= theirs + MAX_CONTEXT_MIB, figures


def allocator_peak() -> Outcome:
    """Only a job with the probe, or one that prints it, need have this metric."""
    run, facts = watched(f"{SAMPLED} --ballast {BALLAST_MIB} --probe")
    ours, theirs = series(run, MEMORY).value, facts["allocated"]
    figures = f"memory {ours:.0f} MiB; PyTorch's peak {theirs:.0f} MiB"
    return math.isclose(ours, theirs, rel_tol=MEMORY_MARGIN), figures


def known_ballast(metric: str) -> Outcome:
    light, heavy = watched(SAMPLED)[0], watched(f"{SAMPLED} --ballast {BALLAST_MIB}")[0]
    growth = series(heavy, metric).value - series(light, metric).value
    figures = f"{metric} grew by {growth:.0f} MiB for a tensor of {BALLAST_MIB} MiB"
    return math.isclose(growth, BALLAST_MIB, rel_tol=MEMORY_MARGIN), figures


# Hooks.


def counted(arguments: str) -> Outcome:
    run = watched(arguments)[0]
    series(run, STEP_TIME)
    clock = run.clock(STEP_TIME)
    return clock == "hook" and run.last_step == STEPS, f"{run.last_step} of {STEPS} by {clock}"


def same_losses(read: Series, losses: list[float]) -> Outcome:
    pairs = zip(read.steps.tolist(), read.values.tolist(), strict=True)
    gaps = [abs(value - losses[step - 1]) for step, value in pairs if 1 <= step <= len(losses)]
    if not gaps:
        raise Unmeasured("the hook read no loss")
    is_same = len(gaps) == len(read.values) and all(gap <= LOSS_MARGIN for gap in gaps)
    return is_same, f"{len(gaps)} losses, at most {max(gaps):.1e} apart"


def silent_loss() -> Outcome:
    run, facts = watched(SAMPLED)
    return same_losses(series(run, LOSS), facts["losses"])


def printed_loss() -> Outcome:
    run = watched("--print")[0]
    return same_losses(series(run, OBJECTIVE), series(run, LOSS).values.tolist())


def unharmed() -> Outcome:
    run, facts = watched(SAMPLED)
    equal = sum(a == b for a, b in zip(facts["losses"], alone()["losses"], strict=True))
    return run.hooked and equal == STEPS, f"{equal} of {STEPS} equal; hooked: {run.hooked}"


def no_sync() -> Outcome:
    """A sync inside the hook would raise there and switch it off, so steps would be lacking."""
    is_counted, count = counted("--forbid-syncs")
    facts = watched("--forbid-syncs")[1]
    raises, ran_ahead = facts.get("syncs_raise", False), facts["ran_ahead"]
    figures = f"{count}; a sync raises: {raises}; a step ended ahead of the GPU: {ran_ahead}"
    return is_counted and raises and ran_ahead, figures


def amp() -> Outcome:
    is_counted, count = counted("--way amp")
    skipped = watched("--way amp")[1]["skipped"]
    return is_counted and skipped > 0, f"{count}, of which the scaler skipped {skipped}"


def compiled() -> Outcome:
    is_counted, count = counted("--way compiled")
    hooked, plain = watched("--way compiled")[1]["graphs"], alone("--way compiled")["graphs"]
    return is_counted and hooked == plain, f"{count}; graphs and breaks {hooked}, alone {plain}"


def right_time(arguments: str) -> Outcome:
    run, facts = watched(arguments)
    ours, theirs = series(run, STEP_TIME).value, facts["step_time"]
    figures = f"{ours * 1e3:.2f} ms by {run.clock(STEP_TIME)}; the job's own {theirs * 1e3:.2f} ms"
    return math.isclose(ours, theirs, rel_tol=CLOCK_MARGIN), figures


# Turns.


def in_turns(speed: dict) -> Outcome:
    ends = "" if speed["low"] is None else f" [{speed['low']:+.1%}, {speed['high']:+.1%}]"
    figures = f"{speed['verdict']}, {speed['change']:+.1%}{ends} in {speed['rounds']} rounds"
    figures += f" of {speed['schedule']} by {speed['clock']}"
    return (speed["schedule"], speed["clock"]) == ("turns", "hook"), figures


def identical_code(budget: str) -> Outcome:
    speed = compared("--layers 20", "--layers=20", budget, "--explain")
    took_turns, figures = in_turns(speed)
    is_quiet = speed["verdict"] in ("unchanged", "inconclusive")
    return took_turns and is_quiet and abs(speed["change"]) <= CHANGE_MARGIN, figures


def more_work(budget: str) -> Outcome:
    speed = compared("--layers 20", "--layers 22", budget)
    took_turns, figures = in_turns(speed)
    is_right = speed["verdict"] == "regression" and abs(speed["change"] - 0.1) <= CHANGE_MARGIN
    return took_turns and is_right, figures


def added_item(budget: str) -> Outcome:
    """The host's work hides behind the device's, until the host waits in every step."""
    host_ms = alone("--large --layers 20")["step_time"] * 1e3 / 2
    base = f"--layers 20 --host-ms {host_ms:.1f}"
    before, after = (alone(f"--large {base}{end}")["step_time"] for end in ("", " --item"))
    speed, truth = compared(base, f"{base} --item", budget), after / before - 1
    took_turns, figures = in_turns(speed)
    is_right = speed["verdict"] == "regression" and speed["change"] >= truth / 2
    return took_turns and is_right, f"{figures}; {truth:+.1%} without trainpace"


# Profiles and counts.


def exact_counts() -> Outcome:
    """Each layer's product is made once forwards and twice backwards, but the first's only once."""
    (quiet, facts), reading = watched(SAMPLED), watched("--print")[0]
    flops, truth = series(quiet, "flops").value, (3 * facts["layers"] - 1) * facts["layer_flops"]
    syncs = [series(run, "host_syncs").value for run in (quiet, reading)]
    figures = f"{flops:.0f} flops of {truth}; host_syncs without and with a read {syncs}"
    return flops == truth and syncs == [0, 1], figures


def named_operator(budget: str) -> Outcome:
    """Its time must be the device's, since the host only queues it."""
    speed = compared("--layers 4", "--layers 4 --sort", budget)
    sorts = [c for c in speed["why"][:3] if c["kind"] == "operator" and "sort" in c["name"]]
    if not sorts:
        raise Unmeasured(f"{[cause['name'] for cause in speed['why']]}; {speed['why_note']}")
    ours, truth = sorts[0]["head"] - sorts[0]["base"], speed["head"] - speed["base"]
    figures = f"{sorts[0]['name']} at {sorts[0]['where']}: {ours * 1e3:.2f} of {truth * 1e3:.2f} ms"
    return math.isclose(ours, truth, rel_tol=CAUSE_MARGIN), figures


def no_cause(budget: str) -> Outcome:
    speed = compared("--layers 20", "--layers=20", budget, "--explain")
    figures = f"{len(speed['why'])} causes; {speed['why_note']}"
    return speed["why_note"] == "no cause stands out", figures


def named_leak() -> Outcome:
    growth = compared(SAMPLED, f"{SAMPLED} --leak 1", "2m", "--steps 200", MEMORY_GROWTH)
    line = growth["why"][0]["code"] if growth["why"] else growth["why_note"]
    is_right = math.isclose(growth["head"], 1, rel_tol=CAUSE_MARGIN) and "leaked" in (line or "")
    return is_right, f"{growth['verdict']}, {growth['head']:.2f} MiB per step: {line}"


def checks(on_gpu: bool, budget: str) -> list[tuple[str, bool, Callable[[], Outcome]]]:
    """Each one's title, whether it needs a GPU, and itself."""
    memory = GPU_MEMORY if on_gpu else HOST_MEMORY
    return [
        ("NVML: the device", True, devices),
        ("NVML: memory by process", True, memory_by_process),
        ("memory: the allocator's peak", True, allocator_peak),
        ("memory: a known tensor", False, lambda: known_ballast(memory)),
        ("hooks: steps of a silent job", False, lambda: counted(SAMPLED)),
        ("hooks: its losses", False, silent_loss),
        ("hooks: the printed loss", False, printed_loss),
        ("hooks: losses as without them", False, unharmed),
        ("hooks: no added sync", True, no_sync),
        ("hooks: the time of queued steps", True, lambda: right_time("--large --layers 20")),
        ("hooks: AMP with skipped steps", False, amp),
        ("hooks: a compiled step", False, compiled),
        ("hooks: CUDA graphs", True, lambda: right_time("--large --layers 20 --way graph --print")),
        ("turns: identical code", False, lambda: identical_code(budget)),
        ("turns: 10% more work", False, lambda: more_work(budget)),
        ("turns: an added .item()", True, lambda: added_item(budget)),
        ("profiles: exact counts", False, exact_counts),
        ("profiles: an added operator", False, lambda: named_operator(budget)),
        ("profiles: identical code", False, lambda: no_cause(budget)),
        ("profiles: a leak of 1 MiB per step", False, named_leak),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("-k", dest="only", default="", help="only checks with this in their title")
    parser.add_argument("--budget", help="of each comparison; 2m on a GPU, and else 35s")
    asked = parser.parse_args()
    try:
        device = alone()["device"]
    except Unmeasured as error:
        sys.exit(f"the job does not run in this Python, which needs PyTorch; {error}")
    every = checks(bool(device), asked.budget or ("2m" if device else "35s"))
    chosen = [check for check in every if asked.only in check[0]]
    if not chosen:
        parser.error(f"no check has '{asked.only}' in its title")
    print(f"On {device or 'the CPU, as PyTorch sees no GPU'}.\n")
    print("| Check | Result | Figures |\n|---|---|---|")
    failures = 0
    for title, needs_gpu, check in chosen:
        if needs_gpu and not device:
            print(f"| {title} | not run | it needs a GPU |", flush=True)
            continue
        try:
            passed, figures = check()
        except Unmeasured as error:
            passed, figures = False, str(error)
        failures += not passed
        print(f"| {title} | {'pass' if passed else '**fail**'} | {figures} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
