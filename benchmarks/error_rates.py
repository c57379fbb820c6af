"""False alarms and catches of the real scheduler and statistics, on seeded noise.

python benchmarks/error_rates.py            the error rates
python benchmarks/error_rates.py --curve    the verdict against the true change
python benchmarks/error_rates.py --turns    the error rates of rounds in turns
python benchmarks/error_rates.py --rounds   the rounds in turns that a verdict takes
"""

import argparse
import statistics
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from scipy.stats import binom

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.simulation import NOISES, QUIET, TURN_NOISES, TurnNoise, simulate, simulate_turns

# Identical code is tried with budgets from the least, where luck has most room, up to a long one.
NULL_BUDGETS = {1: (3, 5, 10, 30, 200), 20: (3, 4, 6, 10, 20)}
AMPLE = {1: 200, 20: 100}
TURN_BUDGETS = {1: (2, 3, 5, 10, 30), 20: (2, 3, 6, 8, 12)}
# Stored rounds are tried on the noises where they can do most good or harm.
WITH_STORED = ("normal", "luck ±2%", "luck ±15%", "levels 8%")
# Two rounds of this look like a true 25% too often for any rule that decides 25% in two rounds.
# It is shown, and held to the target only where stored rounds have told of it.
BEYOND_TWO_ROUNDS = "luck ±15%"


def false_alarm(noise, cases, seed):
    budgets = NULL_BUDGETS[cases]
    report, _ = simulate(noise, cases, 0.0, budgets[seed % len(budgets)], seed)
    return report.verdict == "regression"


def first_case(noise, cases, slowdown, rounds, seed):
    report, _ = simulate(noise, cases, slowdown, rounds, seed)
    return report.results[0].verdict, report.results[0].rounds


def error_rates(pool, reports, trials):
    print("| noise | cases | false alarms | 4% caught | median rounds |\n|---|--:|--:|--:|--:|")
    met = True
    for noise in NOISES:
        for cases in (1, 20):
            alarms = sum(pool.map(partial(false_alarm, noise, cases), range(reports), chunksize=50))
            count = trials if cases == 1 else trials // 5
            slowed = partial(first_case, noise, cases, 0.04, AMPLE[cases])
            verdicts, rounds = zip(*pool.map(slowed, range(count), chunksize=10), strict=True)
            caught = verdicts.count("regression")
            print(
                f"| {noise} | {cases} | {alarms} of {reports} | {caught} of {count} "
                f"| {statistics.median(rounds):.0f} |",
                flush=True,
            )
            met &= alarms <= 0.01 * reports and caught >= 0.95 * count
    return met


def curve(pool, trials):
    print("| true change | regression | unchanged | inconclusive | median rounds |")
    print("|--:|--:|--:|--:|--:|")
    for slowdown in (0, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.1):
        trial = partial(first_case, "normal", 1, slowdown, 200)
        verdicts, rounds = zip(*pool.map(trial, range(trials), chunksize=10), strict=True)
        tally = Counter(verdicts)
        shares = " | ".join(
            f"{tally[v] / trials:.0%}" for v in ("regression", "unchanged", "inconclusive")
        )
        print(f"| {slowdown:.1%} | {shares} | {statistics.median(rounds):.0f} |", flush=True)
    return True


def in_turns(noise, stored, cases, slowdown, rounds, seed):
    today = TURN_NOISES.get(noise) or TurnNoise.with_error(noise)
    past = {"none": None, "alike": today, "quieter": QUIET}[stored]
    rounds = rounds or TURN_BUDGETS[cases][seed % len(TURN_BUDGETS[cases])]
    report = simulate_turns(today, cases, slowdown, rounds, seed, past)
    return report.verdict, report.results[0].rounds


def turn_error_rates(pool, reports, trials):
    """A row misses its target if its count is too high to come from a rate of 1% by chance, and
    all rows together if they are over 1%."""
    print("| noise | stored rounds | false alarms, 1 case | 20 cases | 4% called unchanged |")
    print("|---|---|--:|--:|--:|")
    rows = [(noise, "none") for noise in TURN_NOISES]
    rows += [(noise, stored) for noise in WITH_STORED for stored in ("alike", "quieter")]
    columns = (1, 0.0, reports // 3), (20, 0.0, reports // 40), (1, 0.04, trials // 4)
    met, all_errors, all_counts = True, 0, 0
    for noise, stored in rows:
        cells = []
        for cases, slowdown, count in columns:
            trial = partial(in_turns, noise, stored, cases, slowdown, None)
            verdicts = [verdict for verdict, _ in pool.map(trial, range(count), chunksize=10)]
            errors = verdicts.count("unchanged" if slowdown else "regression")
            cells.append(f"{errors} of {count}")
            if noise != BEYOND_TWO_ROUNDS or stored == "alike":
                met &= errors <= binom.ppf(0.9995, count, 0.01)
                all_errors, all_counts = all_errors + errors, all_counts + count
        print(f"| {noise} | {stored} | {' | '.join(cells)} |", flush=True)
    return met and all_errors <= 0.01 * all_counts


def rounds_needed(pool, trials):
    print("| error of a round | identical | 4% | 10% | 25% |\n|--:|--:|--:|--:|--:|")
    for error in (0.005, 0.01, 0.015, 0.02):
        cells = []
        for slowdown in (0, 0.04, 0.1, 0.25):
            trial = partial(in_turns, error, "none", 1, slowdown, 200)
            rounds = [count for _, count in pool.map(trial, range(trials), chunksize=10)]
            cells.append(f"{statistics.fmean(rounds):.1f}")
        print(f"| {error:.1%} | {' | '.join(cells)} |", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--reports", type=int, default=2000, help="on identical code, a row")
    parser.add_argument("--trials", type=int, default=500, help="with a slowdown, a row")
    parser.add_argument("--workers", type=int)
    table = parser.add_mutually_exclusive_group()
    for flag in ("--curve", "--turns", "--rounds"):
        table.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.workers) as pool:
        if arguments.curve:
            met = curve(pool, arguments.trials)
        elif arguments.rounds:
            met = rounds_needed(pool, arguments.trials)
        else:
            rates = turn_error_rates if arguments.turns else error_rates
            met = rates(pool, arguments.reports, arguments.trials)
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
