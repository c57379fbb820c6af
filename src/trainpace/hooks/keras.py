"""Steps of keras."""

from typing import Any


def patch(module: Any) -> None:
    """Not written yet."""
