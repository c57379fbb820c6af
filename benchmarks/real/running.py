"""One comparison, through the command line, in a repository of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from installations import HERE, Version
from plans import Trial

_KEPT_OUTPUT = 4000  # characters, from the end
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_GIT = ("git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com")


def variables(python: Path) -> dict[str, str]:
    """As in a shell in which that Python's environment is active, with no setting of trainpace."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TRAINPACE_", "GIT_"))}
    return inherited | _OFFLINE | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}


def compare(
    trial: Trial, version: Version, python: Path, flags: list[str], cap: float | None
) -> dict:
    """Its `report` is None if it gave no answer, and its `exit_code` too if the cap ended it."""
    env = variables(python) | {"PYTHONPATH": str(version.folder)}
    with tempfile.TemporaryDirectory() as name:
        repository, report, output = (Path(name, part) for part in ("repo", "report.json", "out"))
        _commit_both(repository, trial, env)
        arguments = ["compare", "HEAD~1", "HEAD", *flags]
        command = [sys.executable, "-m", "trainpace", *arguments, "--output", report]
        with _neighbour(trial.has_neighbour), output.open("w") as stream:
            began = time.perf_counter()
            exit_code = _run(command, cap, cwd=repository, env=env, stdout=stream, stderr=stream)
            seconds = time.perf_counter() - began
        has_answer = exit_code in (0, 1) and report.exists()
        return {
            "arguments": arguments,
            "exit_code": exit_code,
            "seconds": seconds,
            "report": json.loads(report.read_text()) if has_answer else None,
            "output": output.read_text(errors="replace")[-_KEPT_OUTPUT:],
        }


def _commit_both(repository: Path, trial: Trial, env: dict[str, str]) -> None:
    def git(*arguments: str) -> None:
        subprocess.run([*_GIT, *arguments], cwd=repository, env=env, check=True)

    repository.mkdir()
    git("init", "--quiet", "--initial-branch=main")
    for side, files in (("base", trial.files), ("head", trial.edits)):
        for name, text in files.items():
            (repository / name).write_text(text)
        git("add", "--all")
        git("commit", "--quiet", "--no-gpg-sign", "--message", side)


def _neighbour(present: bool) -> contextlib.AbstractContextManager:
    """It ends with the block, which closes its standard input."""
    if not present:
        return contextlib.nullcontext()
    command = [sys.executable, HERE.parent / "verdicts/neighbour.py"]
    return subprocess.Popen(command, stdin=subprocess.PIPE)


def _run(command: list, cap: float | None, **settings: object) -> int | None:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **settings) as process:
        try:
            return process.wait(cap)
        except subprocess.TimeoutExpired:
            return None
        finally:
            process.terminate()  # trainpace ends its jobs before it exits
