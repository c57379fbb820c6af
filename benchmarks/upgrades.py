"""Judges and bisects the upgrades behind real regressions, each from one environment.

python benchmarks/upgrades.py --environments DIR [-k SCRIPT]

DIR has NAME-base for each case, as real/regressions/environments.py builds them.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainpace.measure.comparison import Matchup
from trainpace.measure.plan import plan_commands
from trainpace.measure.session import open_session
from trainpace.measure.task import Checkout
from trainpace.measure.upgrades import Upgrade, Wanted
from trainpace.model.comparison import Side
from trainpace.model.machine import RunEnvironment
from trainpace.model.options import Options
from trainpace.repo.files import folder_state

REGRESSIONS = Path(__file__).parent / "real/regressions"
# A few releases on each side of the two that the report names.
RANGES = {
    "column_read.py": ("4.1.0", "4.4.2"),
    "keras_fit.py": ("3.0.0", "3.0.4"),  # 3.0.5 has the fix
    "llama_mask.py": ("4.36.2", "4.38.2"),
    "lora.py": ("0.11.0", "0.12.0"),
}
REPEATS = 5


def trainpace(folder: Path, *arguments: str) -> tuple[dict, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "trainpace", *arguments, "--format", "json"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode > 1:
        sys.exit(f"trainpace {arguments[0]} failed")
    return json.loads(done.stdout), time.perf_counter() - start


def cached_layer_seconds(folder: Path, command: str, requirement: str) -> float:
    """From a command's plan to both sides being ready to launch."""
    options = Options(folder=folder, head_with=[requirement])
    plan = plan_commands([command], options)
    with open_session(plan.project, options) as session:
        start = time.perf_counter()
        base, head = (
            session.variant(case, Checkout(Side(side), RunEnvironment(folder)))
            for side, case in plan.cases.items()
        )
        Upgrade(session, Wanted(), Wanted(plan.head_with)).equip(Matchup(base, [head]))
        return time.perf_counter() - start


def uv_seconds(folder: Path, requirement: str) -> float:
    """The peer: `uv run --with`, which layers the package with all that it depends on."""
    start = time.perf_counter()
    uv = str(Path(sys.executable).with_name("uv"))
    command = [uv, "run", "-q", "--no-project", "--with", requirement, "python", "-c", ""]
    subprocess.run(command, cwd=folder, check=True)
    return time.perf_counter() - start


def measure(case: dict, environment: Path, folder: Path) -> None:
    script, (requirement,) = case["script"], case["head"]
    shutil.copy(REGRESSIONS / script, folder)
    command, package = f"python {script}", requirement.partition("==")[0]
    before = folder_state(environment)

    report, seconds = trainpace(folder, "compare", "--command", command, "--head-with", requirement)
    speed = next(result for result in report["results"] if result["speed"])
    cause = speed["why"][0]["name"] if speed["why"] else "none"
    change = "no change" if speed["change"] is None else f"{speed['change']:+.1%}"
    print(f"{script} compare: {report['verdict']} {change}, cause {cause}, {seconds:.0f} s")

    ours = statistics.median(
        cached_layer_seconds(folder, command, requirement) for _ in range(REPEATS)
    )
    print(f"{script} cached layer: {ours:.2f} s")
    if package == "datasets":  # for the others, uv would fetch PyTorch or leave it out
        peer = statistics.median([uv_seconds(folder, requirement) for _ in range(REPEATS + 1)][1:])
        print(f"{script} uv run --with, cached: {peer:.2f} s, ratio {ours / peer:.1f}")

    arguments = ("--package", package, *RANGES[script], "--command", command)
    found, seconds = trainpace(folder, "bisect", *arguments)
    cause = found["why"][0]["name"] if found["why"] else "none"
    print(
        f"{script} bisect: {found['release']} ({found['reason']}), cause {cause}, "
        f"{len(found['trials'])} comparisons, {seconds:.0f} s"
    )
    print(f"{script} environment unchanged: {folder_state(environment) == before}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environments", type=Path, required=True)
    parser.add_argument("-k", default="", help="only scripts with this in their name")
    arguments = parser.parse_args()
    path = os.environ["PATH"]
    for case in json.loads((REGRESSIONS / "cases.json").read_text()):
        if arguments.k in case["script"]:
            environment = arguments.environments.resolve() / f"{Path(case['script']).stem}-base"
            os.environ["PATH"] = f"{environment / 'bin'}{os.pathsep}{path}"
            with tempfile.TemporaryDirectory() as folder:
                measure(case, environment, Path(folder))


if __name__ == "__main__":
    main()
