"""Which of a project's files pin its dependencies."""

import posixpath
import re

PROJECT_FILE = "pyproject.toml"
LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock")

_REQUIREMENTS = re.compile(
    r"(?:^|/)(?:[^/]*requirements[^/]*|constraints[^/]*|requirements/[^/]+)\.txt$", re.IGNORECASE
)
_NOT_READ = re.compile(
    r"(?:^|/)(?:Pipfile\.lock|pixi\.lock|pylock(?:\.[^/]+)?\.toml|(?:conda-lock|environment)\.ya?ml)$"
)


def is_read(path: str) -> bool:
    """Whether trainpace can install the pins of such a file."""
    is_named = posixpath.basename(path) in (PROJECT_FILE, *LOCK_FILES)
    return is_named or _REQUIREMENTS.search(path) is not None


def is_pin_file(path: str) -> bool:
    return is_read(path) or _NOT_READ.search(path) is not None
