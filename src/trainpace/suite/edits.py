"""What a change did to its own suite. The base's suite judges it, so no edit can excuse it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

from trainpace.model.case import Case, speedup_entry
from trainpace.model.errors import TrainpaceError, first_few
from trainpace.model.metric import SPEEDUP, STANDARD, Metric
from trainpace.model.units import convert
from trainpace.suite.load import Suite

# The fields of Case and Metric that the file spells otherwise.
_FILE_KEYS = {
    "limits": "limit",
    "own_launcher": "launcher",
    "throughput_scope": "metric.throughput.scope",
}
_MAX_EDITS = 12  # named in one note


@dataclass(frozen=True)
class CaseEdit:
    """A case of the base's suite that the head's suite changes or lacks."""

    base: Case
    head: Case | None
    # The head's under the base's gates; None if it is gone, or if those gates undo the edit.
    revised: Case | None = None

    @property
    def changes_the_run(self) -> bool:
        return self.head is None or self.revised is not None


def find_edits(
    base: Iterable[Case], head: Iterable[Case], tolerance: float | None, rebuilt: bool = False
) -> dict[str, CaseEdit]:
    """By the case's name. `rebuilt` says that the suites' builds differ, which edits every case."""
    heads = {case.name: case for case in head}
    edits = {}
    for old in base:
        new = heads.get(old.name)
        if new is None:
            edits[old.name] = CaseEdit(old, None)
        elif rebuilt or new != old:
            revised = under_base_gates(new, old, tolerance)
            undone = not rebuilt and revised == under_base_gates(old, old, tolerance)
            edits[old.name] = CaseEdit(old, new, None if undone else revised)
    return edits


def under_base_gates(head: Case, base: Case, tolerance: float | None) -> Case:
    """The head's case. Where the base has no rule of its own, the head may tighten the default."""
    metrics = {}
    for name in {**base.metrics, **head.metrics}:
        new, old = head.metric(name), base.metric(name)
        if name not in head.metrics:
            # The head's log need not match a pattern that its suite has dropped.
            if name in STANDARD or not old.pattern:
                metrics[name] = replace(old, pattern=None)
        elif name not in base.metrics and name not in STANDARD:
            metrics[name] = new
        else:
            tighter = new.tolerance is not None and new.tolerance <= old.tolerance_or(tolerance)
            usual = STANDARD[name].better if name in STANDARD else new.better
            metrics[name] = replace(
                new,
                tolerance=new.tolerance if old.tolerance is None and tighter else old.tolerance,
                gate=old.gate if old.gate is not None else new.gate or None,
                limits=old.limits or new.limits,
                better=old.better or usual,
            )
    # An entry that says nothing would still steer which metric stands for the speed.
    plain = {name: Metric(name, better=standard.better) for name, standard in STANDARD.items()}
    kept = {name: rule for name, rule in metrics.items() if rule != plain.get(name)}
    return replace(head, metrics=kept, min_speedup=base.min_speedup or head.min_speedup)


def as_edited(case: Case) -> Case:
    """Under a name of its own, to stand beside the base's version, which judges any speed-up."""
    left_out = SPEEDUP if speedup_entry(case) else None
    metrics = {name: rule for name, rule in case.metrics.items() if name != left_out}
    return replace(case, metrics=metrics, edited=True)


def for_base_code(edited: Case, base: Case) -> Case:
    """The edited case, but launched and read in the way that the base's code was written for.

    Its length and its clock are the edited case's, since both sides must share them.
    """
    metrics = dict(edited.metrics)
    for name in {**base.metrics, **edited.metrics}:
        if name in STANDARD or (name in base.metrics and name in edited.metrics):
            old, new = base.metric(name), edited.metric(name)
            unit = old.unit if _units_compare(old, new) else new.unit
            metrics[name] = replace(new, pattern=old.pattern or new.pattern, unit=unit)
    return replace(
        base,
        steps=edited.steps,
        duration=edited.duration,
        timeout=max(base.timeout, edited.timeout),
        metrics=metrics,
        hooks=edited.hooks,
        edited=edited.edited,
    )


def _units_compare(old: Metric, new: Metric) -> bool:
    default = STANDARD[old.name].unit if old.name in STANDARD else ""
    try:
        convert(1.0, old.unit or default or "", new.unit or default or "")
    except TrainpaceError:
        return False
    return True


def describe_edits(base: Suite, head: Suite, more: Sequence[str] = ()) -> str | None:
    """The edited keys, as a list for a sentence."""
    builds = ("setup", "setup_inputs", "link")
    edits = [*more, *(key for key in builds if getattr(base, key) != getattr(head, key))]
    old, new = ({case.name: case for case in suite.cases} for suite in (base, head))
    edits += [f"{name} added" for name in new if name not in old]
    edits += [f"{name} removed" for name in old if name not in new]
    for name in filter(old.__contains__, new):
        edits += [f"{new[name].benchmark}.{key}" for key in _changed_keys(old[name], new[name])]
    return first_few(dict.fromkeys(edits), _MAX_EDITS) or None


def _changed_keys(old: Case, new: Case) -> list[str]:
    keys = [_FILE_KEYS.get(key, key) for key in _differing(old, new) if key != "metrics"]
    for name in {**old.metrics, **new.metrics}:
        differing = _differing(old.metric(name), new.metric(name))
        if name in STANDARD and (name not in old.metrics or name not in new.metrics):
            differing = [key for key in differing if key != "better"]
        keys += [f"metric.{name}.{_FILE_KEYS.get(key, key)}" for key in differing]
    return keys


def _differing(old: Case | Metric, new: Case | Metric) -> list[str]:
    return [key.name for key in fields(old) if getattr(old, key.name) != getattr(new, key.name)]
