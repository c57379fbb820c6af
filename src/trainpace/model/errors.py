"""The errors that reach the user as a message and exit code 2."""

import contextlib
import difflib
from collections.abc import Collection, Iterable, Iterator

MOST_NAMED = 5  # in one message
_ONLY_ON_UNIX = ("fcntl", "termios", "tty", "pty", "resource", "SIGKILL", "SIGHUP", "SIGTSTP")


class TrainpaceError(Exception):
    """trainpace could not do its job. The message names the cause and, if it can, the fix."""


@contextlib.contextmanager
def refusing_without_unix() -> Iterator[None]:
    """What needs Unix is imported only when it is used, so on Windows that import is what fails."""
    try:
        yield
    except (ModuleNotFoundError, AttributeError) as error:
        if error.name not in _ONLY_ON_UNIX:
            raise
        raise TrainpaceError(
            "launching jobs needs Linux or macOS; on Windows, use WSL. Commands that only read "
            "files, such as read, import, check and compare --log, work here"
        ) from None


class NotFound(TrainpaceError):
    """What was asked for is not in the store."""


def first_few(names: Collection[str], most: int = MOST_NAMED) -> str:
    """A list for a message, with how many were left out."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    known = list(choices)
    near = difflib.get_close_matches(word.lower(), known, n=1)
    if near:
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."
