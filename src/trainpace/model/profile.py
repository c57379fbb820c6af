"""A launch that is made only to be profiled: what it is to measure, and what it found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Instrument = Literal["warm_up", "counts", "compiles", "stacks", "operators", "memory"]


class Window(NamedTuple):
    """The steps after `after` and up to `last`, and what watches them."""

    instrument: Instrument
    after: int
    last: int


class Frame(NamedTuple):
    """A line of a function. The first three fields are the same wherever its file has moved it."""

    module: str  # its file, or __main__ for the script
    function: str  # qualified; empty where only the line is known
    code: str
    file: str  # within its package or its project
    line: int
    package: str = ""  # the top-level one; empty for the user's own code
    digest: int = 0  # of the function's bytecode

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


class Site(NamedTuple):
    """What an amount is charged to."""

    stack: tuple[Frame, ...]  # the outermost first
    operator: str = ""


Amounts = dict[Site, float]


@dataclass(frozen=True)
class Profile:
    """What the hooks of one launch measured."""

    windows: Sequence[Window]
    # By measure and rank, and then by the number of the window. Each is per step, but for memory
    # that is held and for the compilations of the warm-up.
    amounts: Mapping[tuple[str, int], Mapping[int, Amounts]]
    # For each top-level package that was imported, its distribution and version.
    packages: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    own_lines: frozenset[int] = frozenset()  # the CRC-32 of each, stripped
    faults: Mapping[str, str] = field(default_factory=dict)  # by instrument
    is_asynchronous: bool = False

    def ranks(self, measure: str) -> list[int]:
        return sorted(rank for name, rank in self.amounts if name == measure)
