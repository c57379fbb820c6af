"""Steps of paddle."""

from typing import Any


def patch(module: Any) -> None:
    """Not written yet."""
