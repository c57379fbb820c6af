"""Which of the things that a loop trains, such as a GAN's two optimizers, ends its step."""

from __future__ import annotations

from collections.abc import Hashable

# More than the updates that a critic usually gets for each one of its generator, which are 5.
_TAKES_OVER_AFTER = 8


class Leader:
    """The first to update leads, until another has updated many times without it."""

    def __init__(self) -> None:
        self.current: Hashable | None = None
        self._updates_since: dict[Hashable, int] = {}

    def ends_step(self, trainer: Hashable) -> bool:
        """Call it at each update, with what made it."""
        if self.current is not None and trainer != self.current:
            updates = self._updates_since[trainer] = self._updates_since.get(trainer, 0) + 1
            if updates < _TAKES_OVER_AFTER:
                return False
        self.current = trainer
        self._updates_since.clear()
        return True
