"""From matchups to a stored report; and `compare` for commands and for the values of an axis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainpace.measure.checkouts import Checkouts, in_place
from trainpace.measure.comparison import CaseComparison, Matchup
from trainpace.measure.explaining import Explaining, explain
from trainpace.measure.loop import measure
from trainpace.measure.plan import plan_axis, plan_commands
from trainpace.measure.scheduler import BudgetScheduler
from trainpace.measure.session import Session, open_session
from trainpace.measure.task import (
    Variant,
    described,
    hardware_notes,
)
from trainpace.measure.upgrades import Upgrade, Wanted
from trainpace.model.case import Case, Command
from trainpace.model.causes import Flame
from trainpace.model.comparison import Report, Result, Side, make_report
from trainpace.model.errors import TrainpaceError, first_few
from trainpace.model.machine import Machine
from trainpace.model.options import Options
from trainpace.model.packages import PackageChange, Packages, merged, package_changes
from trainpace.model.round import Round
from trainpace.model.run import Run

_RECALLED_ROUNDS = 30  # stored rounds of a case, to learn a launch's luck from
_MOST_LISTED = 30  # packages in a note


class Comparison:
    """One report in the making. Its cases are measured in one pass or in several."""

    def __init__(
        self,
        session: Session,
        options: Options,
        upgrade: Upgrade | None = None,
        by: str | None = None,
    ) -> None:
        """`by` is the matrix axis, where the sides are rivals."""
        self._session, self._pool, self._recorder = session, session.pool, session.recorder()
        self._options, self._by = options, by
        self._upgrade = upgrade or Upgrade(session, Wanted(), Wanted())
        self._passes: list[BudgetScheduler] = []
        self._flames: list[Flame] = []
        self._profiling_seconds = 0.0

    def measure(
        self,
        matchups: Sequence[Matchup],
        baselines: Mapping[str, str],
        share: float = 1.0,
    ) -> list[Result]:
        """`share` is this pass's, of what is left of the budget."""
        options = replace(
            self._options,
            budget_spent=self._options.budget_spent + sum(each.seconds for each in self._passes),
            budget_share=self._options.budget_share * share,
        )
        for matchup in matchups:
            self._upgrade.equip(matchup)
        matchups = [replace(each, past_rounds=self._past_rounds(each)) for each in matchups]
        scheduler = BudgetScheduler(matchups, options, self._by is not None, baselines)
        self._passes.append(scheduler)
        measure(scheduler, self._pool, self._recorder)
        by_head = scheduler.results()
        explaining = {
            head: Explaining(task, head, by_head[head], options, self._by is not None)
            for task in scheduler.tasks
            for head in task.heads
            if task.base and task not in scheduler.abandoned
        }
        self._profiling_seconds += explain(list(explaining.values()), self._pool, options.progress)
        self._flames += (flame for task in explaining.values() for flame in task.flames)
        by_head |= {head: task.results for head, task in explaining.items()}
        runs = {variant: runs for task in scheduler.tasks for variant, runs in task.runs.items()}
        return self._upgrade.review(scheduler.with_speedups(by_head), runs)

    def _past_rounds(self, matchup: Matchup) -> list[Round]:
        """Commands all have one case name, so theirs are told by their sides. A cluster's nodes
        are not known yet, unless --machine names them."""
        options, machine = self._options, self._session.machine
        if matchup.base is None or (options.on != "local" and not options.machine):
            return []
        sides = [variant.side for variant in matchup.variants] if matchup.commands_given else []
        name, find = matchup.heads[0].case.name, self._session.store.find
        try:
            return find.recent_rounds(
                name, machine.name, _RECALLED_ROUNDS, machine.former_name, sides
            )
        except TrainpaceError:  # a store that has failed must not end a search
            return []

    def runs_of(self, variant: Variant) -> list[Run]:
        tasks = (task for scheduler in self._passes for task in scheduler.tasks)
        return [run for task in tasks for run in task.runs.get(variant, ())]

    def report(
        self, results: Sequence[Result], sides: Sequence[Side], notes: Sequence[str] = ()
    ) -> Report:
        """Make the report, and store it as it is given."""
        passes, options = self._passes, self._options
        variants = [v for each in reversed(passes) for task in each.tasks for v in task.variants]
        tasks = [task for each in passes for task in each.tasks]
        imported = {v: _imported(runs) for task in tasks for v, runs in task.runs.items()}
        sides = [_with_packages(described(side, variants), imported) for side in sides]
        packages = [] if self._by else self._package_changes(tasks, imported)
        notes = [*notes, *(note for each in passes for note in each.notes())]
        notes += hardware_notes(variants)
        notes += [] if self._by else _software_notes(sides, packages)
        notes += self._upgrade.notes
        method_notes = (note for each in passes for note in each.method_notes())
        notes = list(dict.fromkeys(notes))
        machine = self._recorder.machine_of(variants)
        report = replace(
            make_report(
                results,
                sides,
                options.accept,
                options.command_line,
                notes,
                options.strict,
                options.rule_out,
            ),
            method_notes=tuple(dict.fromkeys(method_notes)),
            machine=machine,
            other_machines=_other_machines(variants, machine),
            by=self._by,
            packages=tuple(packages),
            flames=tuple(f for f in self._flames if any(r.case == f.case for r in results)),
            profiling_seconds=self._profiling_seconds or None,
            seconds=sum(each.seconds for each in passes),
        )
        self._recorder.add_report(report, self._session.occasion)
        return report

    def _package_changes(
        self, tasks: Sequence[CaseComparison], imported: Mapping[Variant, Packages | None]
    ) -> list[PackageChange]:
        """Case by case, since cases may have environments of their own. Those asked for first."""
        changes: list[PackageChange] = []
        for task in tasks:
            before = imported[task.base] if task.base else None
            both_ran = all(any(run.status == "ok" for run in runs) for runs in task.runs.values())
            for after in (imported[head] for head in task.heads):
                if before is not None and after is not None:
                    found = package_changes(before, after)
                    changes += (change for change in found if both_ran or change.is_on_both_sides)
        asked = self._upgrade.names
        if any(variant.checkout.environment.root for variant in imported):
            # The code under test may have a new version at every commit.
            own = {self._session.project.package} - set(asked)
            changes = [change for change in changes if change.name not in own]
        return sorted(dict.fromkeys(changes), key=lambda change: change.name not in asked)


def compare_cases(
    session: Session,
    matchups: Sequence[Matchup],
    sides: Sequence[Side],
    options: Options,
    upgrade: Upgrade | None = None,
    baselines: Mapping[str, str] | None = None,
) -> Report:
    comparison = Comparison(session, options, upgrade)
    return comparison.report(comparison.measure(matchups, baselines or {}), sides)


def compare_commands(commands: Sequence[Command], options: Options | None = None) -> Report:
    """Compare each command with the first."""
    options = options or Options()
    plan = plan_commands(commands, options)
    with open_session(plan.project, options) as session:
        variants: list[Variant] = []
        for side, case in plan.cases.items():
            venv = options.head_env if variants else options.base_env
            variants.append(session.variant(case, in_place(Side(side), options.folder, venv)))
        matchup = Matchup(variants[0], variants[1:], commands_given=True)
        upgrade = Upgrade(session, Wanted(plan.base_with), Wanted(plan.head_with))
        return compare_cases(session, [matchup], list(map(Side, plan.cases)), options, upgrade)


def compare_by(axis: str, options: Options | None = None) -> Report:
    """Compare the values of a matrix axis with its first, at this checkout."""
    options = options or Options()
    plan = plan_axis(axis, options)
    with open_session(plan.project, options) as session:
        here = Checkouts(session, plan.suite).here()

        def variant(case: Case) -> Variant:
            side = replace(here.side, name=f"{axis}={case.params[axis]}")
            return session.variant(case, replace(here, side=side))

        matchups = [
            Matchup(variant(base) if base else None, [variant(head) for head in heads])
            for base, heads in plan.groups
        ]
        bases = [matchup.base for matchup in matchups if matchup.base]
        heads = [head for matchup in matchups for head in matchup.heads]
        sides = {variant.side: variant.checkout.side for variant in (*bases, *heads)}
        comparison = Comparison(session, options, by=axis)
        results = comparison.measure(matchups, plan.suite.speedup_baselines)
        return comparison.report(results, list(sides.values()), [*plan.notes, *here.notes])


def _other_machines(variants: Sequence[Variant], usual: Machine) -> dict[str, tuple[Machine, ...]]:
    by_case: dict[str, list[Machine]] = {}
    for variant in variants:
        by_case.setdefault(variant.case.name, []).extend(variant.machines)
    return {case: tuple(dict.fromkeys(ran)) for case, ran in by_case.items() if set(ran) - {usual}}


def _imported(runs: Sequence[Run]) -> Packages | None:
    """By the launches that worked, as one that fails may not get to all its imports."""
    records = [run.packages for run in [run for run in runs if run.status == "ok"] or runs]
    return merged(records) if any(record is not None for record in records) else None


def _with_packages(side: Side, imported: Mapping[Variant, Packages | None]) -> Side:
    records = (packages for variant, packages in imported.items() if variant.side == side.name)
    return replace(side, packages=merged(records))


def _software_notes(sides: Sequence[Side], packages: Sequence[PackageChange]) -> list[str]:
    """What the job imported, and Python or a framework that is only known to be installed."""
    base, *heads = sides
    installed = (
        change
        for head in heads
        for change in package_changes(base.software, head.software)
        if change.name not in base.packages.keys() & head.packages.keys()
    )
    both = [str(change) for change in (*packages, *installed) if change.is_on_both_sides]
    listed = {
        "packages that differ": first_few(dict.fromkeys(both), _MOST_LISTED),
        "only the base imports": first_few([f"{c.name} {c.base}" for c in packages if not c.head]),
        "only the head imports": first_few([f"{c.name} {c.head}" for c in packages if not c.base]),
    }
    return [f"{label}: {text}" for label, text in listed.items() if text]
