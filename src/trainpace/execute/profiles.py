"""Gathers what the hooks of a profiled launch send."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from trainpace.model.packages import ImportedModule
from trainpace.model.profile import Amounts, Frame, Profile, Site, Window
from trainpace.model.run import StepScale

_LEVELS = ("held", "peak", "first_compiles")  # these are not per step
_WORKERS = "worker_time"


class ProfileReader:
    """Takes the messages of all ranks and their workers."""

    def __init__(self, windows: Sequence[Window], scale: StepScale) -> None:
        self._windows, self._scale = windows, scale
        self._amounts: defaultdict[tuple[str, int], dict[int, Amounts]] = defaultdict(dict)
        # Workers' samples belong to the window that their rank reports next.
        self._of_workers: defaultdict[int, Amounts] = defaultdict(dict)
        self._python = ""  # its version
        self._own_lines: set[int] = set()
        self._faults: dict[str, str] = {}

    def take(self, rank: int, body: dict[str, Any]) -> None:
        self._python = body.get("python", self._python)
        self._own_lines.update(body.get("own_lines", ()))
        self._faults |= dict([body["fault"]]) if "fault" in body else {}
        if "amounts" not in body:
            return
        frames = [Frame(*fields) for fields in body["frames"]]
        measured = {name: _sites(rows, frames) for name, rows in body["amounts"].items()}
        if "window" not in body:
            waiting = self._of_workers[rank]
            for site, seconds in measured[_WORKERS].items():
                waiting[site] = waiting.get(site, 0.0) + seconds
            return
        number, of_workers = body["window"], self._of_workers.pop(rank, {})
        window = self._windows[number]
        follows_on = number and self._windows[number - 1].last == window.after
        if window.instrument == "stacks" and follows_on:
            measured[_WORKERS] = of_workers
        steps = body["updates"] * self._scale.steps / self._scale.updates
        for name, sites in measured.items():
            divisor = 1.0 if name in _LEVELS else steps
            self._amounts[name, rank][number] = {s: amount / divisor for s, amount in sites.items()}

    def profile(self, is_asynchronous: bool, modules: Iterable[ImportedModule]) -> Profile:
        packages = {module: (package, release) for module, package, release in modules}
        return Profile(
            self._windows,
            dict(self._amounts),
            packages | ({"python": ("python", self._python)} if self._python else {}),
            frozenset(self._own_lines),
            self._faults,
            is_asynchronous,
        )


def _sites(rows: list[list[Any]], frames: Sequence[Frame]) -> Amounts:
    """Stacks that differed only in the hooks' own frames are one."""
    amounts: Amounts = {}
    for numbers, operator, amount in rows:
        site = Site(tuple(frames[number] for number in numbers), operator)
        amounts[site] = amounts.get(site, 0.0) + amount
    return amounts
