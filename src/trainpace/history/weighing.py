"""What a comparison with the last good commit makes of a suspect of `check`.

It launches nothing, so the dashboard asks it about stored comparisons too.
"""

from dataclasses import replace

from trainpace.history.series import History
from trainpace.history.verdict import warned, with_context
from trainpace.model.case import AS_EDITED
from trainpace.model.comparison import Report, Result
from trainpace.model.machine import Machine
from trainpace.model.metric import LOSS, SPEED_CHECKS, SPEEDS
from trainpace.model.packages import DEPENDENCIES
from trainpace.model.units import format_change, short_commit


def weighed(suspect: Result, again: Report, history: History, new_machine: bool = False) -> Result:
    """Only a comparison that rules the regression out, on the series' own machine, clears it."""
    measured = _counterpart(suspect, again)
    if measured is None or not _is_compared(measured):
        why = measured and (measured.cause or next(iter(measured.warnings), None))
        return not_measured(suspect, why or f"the two commits did not both give {suspect.metric}")
    summary = f"side by side with {short_commit(suspect.standing.last_good)}, "
    summary += f"{measured.metric} is {format_change(measured.change)}"
    if measured.low is not None:
        summary += f" [{format_change(measured.low)}, {format_change(measured.high)}]"
    least, _, most = _worsening(measured)
    # On a new machine the history has no sound figures, so the comparison's stand.
    settled = _with_figures_of(measured, suspect) if new_machine else suspect
    if confirms(again, suspect):
        cause = f"confirmed: {summary}"
        if suspect.verdict == "regression" and suspect.cause:
            cause += f"; {suspect.cause}"
        settled = with_context(settled, confirmed=True, needs_confirming=False)
        causes = {name: getattr(measured, name) for name in ("why", "unexplained", "why_note")}
        return replace(settled, verdict="regression", cause=cause, **causes)
    if measured.verdict in ("inconclusive", "regression") or most > (suspect.tolerance or 0):
        why = measured.cause or "a larger --budget may settle it"
        return warned(suspect, f"not settled: {summary}; {why}")
    for result in again.results:
        if (result.case, result.metric) == (measured.case, DEPENDENCIES):
            return warned(suspect, f"not settled: {summary}, but without {result.cause}")
    for machine in again.other_machines.get(measured.case) or [again.machine or Machine()]:
        if suspect.standing.machine not in _names_of(machine, history):
            return warned(
                suspect,
                f"{summary}, but that was on {machine.name}, not on {suspect.standing.machine}; "
                "if they are one machine, say so with --machine",
            )
    if suspect.metric == LOSS and not _at_the_same_loss(suspect, measured):
        return warned(suspect, f"not settled: {summary}, but at another point of training")
    code = "and the code is within the tolerance" if least > 0 else "not the code"
    cause = f"the machine or its environment changed, {code}: {summary}"
    settled = with_context(settled, confirmed=False, needs_confirming=False)
    return replace(settled, verdict="unchanged", cause=cause)


def _counterpart(suspect: Result, again: Report) -> Result | None:
    """The comparison's result that answers for the suspect, or that says why none does."""
    # Where the suite was edited in between, the history holds each commit's own version.
    results = [result for result in again.results if result.case == suspect.case + AS_EDITED]
    results = results or [result for result in again.results if result.case == suspect.case]
    wanted = [result for result in results if result.metric == suspect.metric]
    if is_speed(suspect.metric):  # the comparison makes its own choice among them
        wanted = [r for r in results if r.speed or (r.gate and is_speed(r.metric))]
        wanted.sort(key=lambda result: (not result.fails(), not result.speed))
    failed, new = ([r for r in results if r.verdict == verdict] for verdict in ("failed", "new"))
    return next(iter(failed + wanted + new), None)


def _is_compared(measured: Result) -> bool:
    return measured.verdict not in ("failed", "new", "missing")


def confirms(again: Report, suspect: Result) -> bool:
    """By today's tolerance: the comparison took the last good commit's."""
    measured = _counterpart(suspect, again)
    if measured is None or not _is_compared(measured):
        return False
    least, worsening, _ = _worsening(measured)
    from_zero = measured.verdict == "regression" and measured.change is None
    is_luck = measured.verdict == "inconclusive" and worsening > (measured.tolerance or 0)
    return from_zero or (least > 0 and worsening > (suspect.tolerance or 0) and not is_luck)


def _worsening(result: Result) -> tuple[float, float, float]:
    """The estimate between its ends, positive for the worse. Zeros where there is no interval."""
    if result.worsening_ends is None or result.change is None:
        return 0, 0, 0
    least, most = result.worsening_ends
    return least, result.worsening, most


def is_speed(metric: str) -> bool:
    return metric in SPEEDS or metric in SPEED_CHECKS


def not_measured(suspect: Result, why: str) -> Result:
    return warned(suspect, f"not measured again: {why}")


def _names_of(here: Machine, history: History) -> list[str]:
    """What the history may call this machine: by its hardware, by any label, or not at all."""
    hardware = replace(here, label="").name
    stored = [environment.machine for environment in history.environments.values()]
    same = [machine.name for machine in stored if replace(machine, label="").name == hardware]
    present = {machine.name for machine in stored if machine.former_name}
    former = [m.name for m in stored if here.was(m) and m.name not in present]
    return [here.name, Machine().name, *same, *former]


def _with_figures_of(measured: Result, suspect: Result) -> Result:
    if (measured.metric, measured.unit) != (suspect.metric, suspect.unit):
        return replace(suspect, base=None, change=None, low=None, high=None)
    figures = ("base", "head", "change", "low", "high")
    return replace(suspect, **{name: getattr(measured, name) for name in figures})


def _at_the_same_loss(suspect: Result, measured: Result) -> bool:
    """A launch that was stopped early says nothing of where a whole one's loss ends."""
    if suspect.base is None or suspect.head is None or measured.base is None:
        return False
    room = max(2 * abs(suspect.head - suspect.base), 0.1 * abs(suspect.base))
    return abs(measured.base - suspect.base) <= room
