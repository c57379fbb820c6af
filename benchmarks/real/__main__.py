"""Verdicts and times of real comparisons, in this tree and in the last release.

    python benchmarks/real regressions        # also small, identical, kinds, causes, quiet, cost
    python benchmarks/real report build/real.jsonl

Each comparison is `trainpace compare` with default flags, in a fresh repository with a fresh store.
Its outcome is appended to the results file as it ends, and one that the file has is not repeated,
so a run can be stopped and resumed. Run it on a machine on which nothing else runs.
"""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path

import hook_cost
import peers
import plans
import tables
from installations import ROOT, Version, framework_python, regression_environments
from results import RELEASE, TREE, Results
from running import compare

LAST_RELEASE = "8966b79"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainpace-benchmarks"
COMMANDS = {
    "regressions": "each stock script with one bad edit, and slowdowns that libraries released",
    "small": "identical code and 4%% more work, on a script that prints every step",
    "identical": "false alarms on identical code, half of them beside a busy neighbour",
    "kinds": "10%% made of different things, and a quarter more work on one of two ranks",
    "causes": "the rank of each true cause, here and in plain diffs of py-spy and torch.profiler",
    "quiet": "causes that --explain names on identical code, and counts that differ",
    "cost": "the hook's share of a PyTorch step of 20 ms",
}
REPEATS = {"regressions": 1, "small": 4, "identical": 5, "kinds": 3, "causes": 1, "quiet": 3}


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in COMMANDS.items():
        command = commands.add_parser(name, help=text)
        add = command.add_argument
        add("--results", type=Path, default=ROOT / "build/real.jsonl", help="the file to add to")
        add("--python", type=Path, help=f"one with the frameworks; by default built in {CACHE}")
        if name == "cost":
            add("--steps", type=int, default=1500, help="for each way of measuring")
        else:
            add_comparing_flags(command, name)
    commands.add_parser("report", help="print a results file as Markdown").add_argument(
        "results", type=Path, metavar="FILE"
    )
    return parser


def add_comparing_flags(command: argparse.ArgumentParser, name: str) -> None:
    add = command.add_argument
    release = LAST_RELEASE if name in ("regressions", "small") else "none"
    add("--release", default=release, metavar="REV", help=f"a revision, or none ({release})")
    add("-k", dest="only", action="append", metavar="TEXT", help="only cases with this in the name")
    add("--repeats", type=int, default=REPEATS[name], help="of each case (%(default)s)")
    add("--flags", default="", help="for trainpace, as in --flags='--budget 2m'")
    add("--tree-flags", default="", help="for this tree alone, as in --tree-flags=--no-hooks")
    add("--cap", type=float, metavar="SECONDS", help="after which a comparison has no answer")
    add("--again", action="store_true", help="repeat what was measured with other source or a cap")
    if name in ("regressions", "causes"):
        add("--environments", type=Path, default=CACHE / "regressions", metavar="FOLDER")


def measure(asked: argparse.Namespace, results: Results, scratch: Path) -> None:
    trials = [
        trial
        for trial in plans.PLANS[asked.command](asked.repeats)
        if any(text in trial.case for text in asked.only or [""])
    ]
    if not trials:
        sys.exit("no case is chosen")
    versions = [Version.of_tree(scratch / TREE)]
    if asked.release != "none":
        versions.append(Version.of_revision(asked.release, scratch / RELEASE))
    python = framework_python(asked.python, CACHE)
    for trial in trials:
        # The versions swap places, so that neither gets the machine's better moments.
        for version in versions[:: -1 if trial.repeat % 2 else 1]:
            identity = {
                "command": asked.command,
                "case": trial.case,
                "repeat": trial.repeat,
                "version": version.name,
                "flags": asked.flags,
                "tree_flags": asked.tree_flags,
            }
            known = results.find(identity)
            is_outdated = known and (known["source"] != version.source or not known["report"])
            if known and not (is_outdated and asked.again):
                continue
            flags = shlex.split(asked.flags)
            flags += shlex.split(asked.tree_flags) if version.name == TREE else []
            environments = None
            if trial.has_environments:
                environments = regression_environments(python, asked.environments, trial.case)
                flags += ["--base-env", environments[0], "--head-env", environments[1]]
            outcome = compare(trial, version, python, [*flags, *trial.flags], asked.cap)
            if trial.cause and outcome["report"]:
                outcome["peers"] = peers.ranks(trial, python, environments, outcome["report"])
            record = results.add(identity | {"source": version.source} | outcome)
            print(f"{trial.case}, {version.name}: {tables.in_brief(record)}", file=sys.stderr)


def main() -> int:
    asked = command_line().parse_args()
    results = Results(asked.results)
    if asked.command == "report":
        if not results.records:
            sys.exit(f"{asked.results} has no results")
        print(tables.report(results.records))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        if asked.command == "cost":
            version = Version.of_tree(Path(folder) / TREE)
            figures = hook_cost.measure(version, framework_python(asked.python, CACHE), asked.steps)
            results.add({"command": "cost", "version": TREE, "source": version.source} | figures)
        else:
            measure(asked, results, Path(folder).resolve())
    print(tables.report([r for r in results.records if r["command"] == asked.command]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
