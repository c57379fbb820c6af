"""Python frames, described so that two checkouts or environments name the same code alike."""

from __future__ import annotations

import functools
import itertools
import json
import linecache
import os
import sys
import zlib
from types import CodeType, FrameType
from typing import Any, Dict, Iterable, Iterator, Tuple

_HOOKS = os.path.dirname(os.path.abspath(__file__))
_ALSO_OURS = ("/trainpace/probe.py", "/execute/bootstrap/sitecustomize.py")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_LONGEST_LINE = 200  # characters
_MOST_OWN_FILES = 2000

# A frame is its code's id and its line, or else a file's name and a line. A site is a stack, the
# outermost frame first, and the operator that was called from there, if any.
Place = Tuple[Any, int]
Site = Tuple[Tuple[Place, ...], str]
Amounts = Dict[str, Dict[Site, float]]  # by what was measured

codes: dict[int, CodeType] = {}  # kept alive, so that their ids stay theirs


@functools.lru_cache(maxsize=None)
def is_ours(path: str) -> bool:
    return path.startswith((_HOOKS, "<trainpace")) or path.endswith(_ALSO_OURS)


@functools.lru_cache(maxsize=None)
def locate(path: str) -> tuple[str, str]:
    """The file within its package or project, and its top-level package, which the user's own
    code has none of."""
    if path.startswith("<"):
        return path, "python"
    path = os.path.abspath(path)
    for mark in ("/site-packages/", "/dist-packages/"):
        if mark in path:
            file = path.rpartition(mark)[2]
            return file, file.partition("/")[0].partition(".")[0]
    if path.startswith(_STANDARD_LIBRARY + os.sep):
        return os.path.relpath(path, _STANDARD_LIBRARY), "python"
    trees = json.loads(os.environ.get("TRAINPACE_TREES") or "{}")
    roots = [trees.get("root"), os.getcwd(), *sorted(sys.path, key=len, reverse=True)]
    root = next((r for r in roots if r and path.startswith(r + os.sep)), os.path.dirname(path))
    return os.path.relpath(path, root), ""


def places(frame: FrameType | None) -> Iterator[Place]:
    """From this frame outwards."""
    while frame:
        codes[id(frame.f_code)] = frame.f_code
        yield id(frame.f_code), frame.f_lineno or 0
        frame = frame.f_back


def caller(frame: FrameType | None, framework: str) -> tuple[Place, ...]:
    """The innermost frame that is neither the framework's nor Python's, as a stack."""
    outer = (place for place in places(frame) if _package_of(place[0], framework) is not None)
    return tuple(itertools.islice(outer, 1))


def own_and_library(outwards: Iterable[Place], framework: str = "numpy") -> tuple[Place, ...]:
    """The user's innermost frame, and the innermost that it calls in a library, as a stack."""
    library: tuple[Place, ...] = ()
    for place in outwards:
        package = _package_of(place[0], framework)
        if package == "":
            return (place, *library)
        library = library or ((place,) if package else ())
    return library


@functools.lru_cache(maxsize=None)
def _package_of(source: Any, framework: str) -> str | None:
    """None for the hooks, Python itself and the framework."""
    path = codes[source].co_filename if source in codes else source
    package = locate(path)[1]
    return None if is_ours(path) or package in ("python", framework, f"{framework}lib") else package


def encode(amounts: Amounts) -> dict[str, Any]:
    """For a message. Each row is the numbers of its frames, its operator and its amount."""
    numbers: dict[Place, int] = {}

    def numbered(stack: Iterable[Place]) -> list[int]:
        return [numbers.setdefault(place, len(numbers)) for place in stack if _describe(place)]

    rows = {
        measure: [[numbered(stack), operator, value] for (stack, operator), value in sites.items()]
        for measure, sites in amounts.items()
    }
    return {"frames": list(map(_describe, numbers)), "amounts": rows}


@functools.lru_cache(maxsize=None)
def _describe(place: Place) -> list[Any] | None:
    """The fields of trainpace's `Frame`. None for a frame of the hooks."""
    source, line = place
    code = codes.get(source)
    path = code.co_filename if code else source
    if is_ours(path):
        return None
    file, package = locate(path)
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_script = script is not None and os.path.abspath(script) == os.path.abspath(path)
    return [
        "__main__" if is_script else file,
        getattr(code, "co_qualname", code.co_name) if code else "",
        _stripped(linecache.getline(path, line)),
        file,
        line,
        package,
        _digest(code) if code else 0,
    ]


def _stripped(line: str) -> str:
    """A long line is cut between two words, since half of a secret would not be redacted."""
    line = line.strip()
    return line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE].rpartition(" ")[0] + " …"


def _digest(code: CodeType) -> int:
    """Of what a function does, wherever it stands. A constant of text may be its docstring."""
    numbers = [each for each in code.co_consts if isinstance(each, (int, float))]
    return zlib.crc32(code.co_code + repr((code.co_names, numbers)).encode())


def own_lines() -> list[int]:
    """A checksum of each line of the user's modules, by which another side's are known as new."""
    paths = {
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    }
    sources = (path for path in paths if isinstance(path, str) and path.endswith(".py"))
    own = sorted(path for path in sources if not (is_ours(path) or locate(path)[1]))
    lines = (line for path in own[:_MOST_OWN_FILES] for line in linecache.getlines(path))
    return list({zlib.crc32(_stripped(line).encode(errors="replace")) for line in lines})
