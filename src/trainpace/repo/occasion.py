"""The pull request or the branch that a command runs for."""

import json
import os
import re
from pathlib import Path

from trainpace.model.round import Occasion, PullRequest
from trainpace.repo.git import Repo

_GITHUB_PULL_REF = re.compile(r"refs/pull/([0-9]{1,9})/\w+")
_NUMBER = re.compile(r"([0-9]{1,9})")


def current_occasion(repo: Repo | None) -> Occasion:
    """By the variables that GitHub Actions and GitLab CI set, or else by the checkout."""
    variables = os.environ
    if number := _GITHUB_PULL_REF.fullmatch(variables.get("GITHUB_REF", "")):
        pull = PullRequest("github", int(number[1]), _github_title())
        return Occasion(variables.get("GITHUB_HEAD_REF", ""), pull)
    if number := _NUMBER.fullmatch(variables.get("CI_MERGE_REQUEST_IID", "")):
        pull = PullRequest("gitlab", int(number[1]), variables.get("CI_MERGE_REQUEST_TITLE", ""))
        return Occasion(variables.get("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME", ""), pull)
    return Occasion((repo and repo.ask("symbolic-ref", "-q", "--short", "HEAD")) or "")


def _github_title() -> str:
    """No measurement fails for want of it."""
    try:
        event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
        return str(event["pull_request"]["title"])
    except (KeyError, OSError, TypeError, ValueError):
        return ""
