"""Steps of pytorch."""

from typing import Any


def patch(module: Any) -> None:
    """Not written yet."""
