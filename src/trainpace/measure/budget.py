"""The measuring time that a command may spend, and what the user is told about it."""

import math

from trainpace.model.options import Options
from trainpace.model.units import format_budget, format_duration

BUDGET_PER_CASE = 300.0  # seconds, by default
_WORTH_A_NOTE = 1.1  # times the budget; a choice


class Budget:
    """One scheduler's part of --budget.

    Rounds are planned for `target`. Only the fewest rounds that a verdict needs go past that, and
    they stop at `limit`, which the default budget does not have.
    """

    def __init__(self, options: Options, cases: int) -> None:
        self._given, self._earlier = options.budget, options.budget_spent
        self._say, self._default = options.progress.say, BUDGET_PER_CASE * cases
        self.limit = max(self._given - self._earlier, 0.0) if self._given else math.inf
        self.target = (self.limit if self._given else self._default) * options.budget_share
        self._told_passed = self._told_too_small = False

    def advice(self, seconds: float) -> str:
        """The flag that would allow this scheduler so many seconds in all."""
        return f"--budget {format_budget(self._earlier + seconds)}"

    def expect(self, seconds: float) -> None:
        """Measuring is going to take this long in all. Says so if that is news."""
        if self._given and seconds > self.limit and not self._told_passed:
            self._told_passed = True
            self._say(
                f"the budget of {format_duration(self._given)} will be passed by about "
                f"{format_duration(seconds - self.limit)}; {self.advice(seconds)} would hold it"
            )
        elif not self._given and seconds > self._default and not self._told_passed:
            self._told_passed = True
            self._say(
                f"the default budget of {format_duration(self._default)} does not hold the fewest "
                f"rounds that a verdict needs, so it grows to about {format_duration(seconds)} or "
                "more; give --budget to set a limit"
            )

    def falls_short(self, needed: float, purpose: str) -> None:
        """The rounds for this purpose would take `needed` in all, and will not all be run."""
        if self._given and not self._told_too_small:
            self._told_too_small = True
            self._say(
                f"the budget of {format_duration(self._given)} is too small for {purpose}; "
                f"{self.advice(needed)} would do"
            )

    def notes(self, spent: float) -> list[str]:
        """For a report, if measuring took noticeably longer than the budget."""
        budget, took = self._given or self._default, spent + self._earlier * bool(self._given)
        if took <= _WORTH_A_NOTE * budget:
            return []
        why = (
            "every case gets its first round, and a round that has begun is finished"
            if self._given
            else "by default it grows to hold the fewest rounds that a verdict needs"
        )
        return [
            f"measuring took {format_duration(took)}, over the budget of "
            f"{format_duration(budget)}: {why}"
        ]
