"""demo: a scratch repository with one harmless change and one that slows training."""

import contextlib
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from trainpace.execute.cleanup import unwinding_on_termination
from trainpace.measure.revisions import compare_revisions
from trainpace.model.comparison import Report
from trainpace.model.errors import TrainpaceError
from trainpace.model.options import Options, Progress
from trainpace.model.run import Run
from trainpace.repo.git import git
from trainpace.store.database import Location
from trainpace.store.store import Store

_SUITE = """\
[benchmark.classifier]
command = [{python}, "train.py"]
env = {{ SEED = "{{seed}}" }}
metric.step_time.tolerance = "4%"
"""
_REPORT = "report.html"
# The user's own git settings, such as signing and hooks, have no place in a scratch repository.
_GIT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "trainpace demo" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "demo@example.invalid" for role in ("AUTHOR", "COMMITTER")},
}


@dataclass(frozen=True)
class DemoChange:
    """One commit of the demo: an edit of the script, and whether it slows training."""

    tag: str
    message: str
    old: str
    new: str
    slower: bool
    budget: float  # what a change leaves unspent goes to the next

    def is_met_by(self, report: Report) -> bool:
        return report.verdict == "regression" if self.slower else report.exit_code() == 0


# The slowdown must be decided, so it comes first. Clearing the other takes whatever time is left.
CHANGES = (
    DemoChange(
        "slower",
        "Watch each layer's gradients",
        "        loss.backward()\n",
        "        loss.backward()\n"
        "        sizes = [(w.grad.std() / w.std()).item() for w in model.parameters()]\n",
        slower=True,
        budget=110,
    ),
    DemoChange(
        "harmless",
        "Name the logits",
        "        loss = nn.functional.cross_entropy(model(images), labels)\n",
        "        logits = model(images)\n"
        "        loss = nn.functional.cross_entropy(logits, labels)\n",
        slower=False,
        budget=50,
    ),
)


class DemoRepository:
    """A git repository with the script at `start`, and a tagged commit for each change."""

    changes = CHANGES

    def __init__(self, folder: Path, kept: bool = False, options: Options | None = None) -> None:
        self._options = options or Options()
        self.folder, self._kept = folder, kept
        self._store = str(folder / ".trainpace")
        self._unspent = 0
        (folder / ".gitignore").write_text(f"/{_REPORT}\n")
        script = resources.files("trainpace.measure").joinpath("demo_train.py.txt").read_text()
        (folder / "trainpace.toml").write_text(_SUITE.format(python=json.dumps(sys.executable)))
        self._git("init", "-q")
        self._git("symbolic-ref", "HEAD", "refs/heads/main")  # `init -b` needs git 2.28
        self._commit(script, "Train a small classifier", "start")
        for change in self.changes:
            script = script.replace(change.old, change.new)
            self._commit(script, change.message, change.tag)

    def diff(self, change: DemoChange) -> str:
        lines = self._git("show", "-U0", "--format=", change.tag).splitlines()
        return "\n".join(line for line in lines if line.startswith(("+ ", "- ")))

    def compare(self, change: DemoChange, progress: Progress) -> Report:
        base = f"{change.tag}~1"
        budget = change.budget + self._unspent
        options = replace(
            self._options,
            progress=progress,
            folder=self.folder,
            store=self._store,
            budget=budget,
            command_line=f"trainpace compare {base} {change.tag} --budget {budget:g}s",
        )
        report = compare_revisions(base, change.tag, options)
        self._unspent = max(int(budget - (report.seconds or 0)), 0)
        return report

    def last_round(self, report: Report) -> tuple[Run, Run] | None:
        """The base's and the head's launch in the newest round that has both."""
        for round in reversed(Store(Location.of(self._store)).rounds()):
            base, head = (round.runs_of(side.name) for side in report.sides)
            if base and head:
                return base[0], head[0]
        return None

    def report_file(self) -> Path:
        """A place that outlasts the demo, and leaves the user's own folder as it was."""
        folder = self.folder if self._kept else Path(tempfile.mkdtemp(prefix="trainpace-demo-"))
        return folder / _REPORT

    def _commit(self, script: str, message: str, tag: str) -> None:
        (self.folder / "train.py").write_text(script)
        self._git("add", ".")
        self._git("commit", "-q", "-m", message)
        self._git("tag", tag)

    def _git(self, *arguments: str) -> str:
        return git(self.folder, *arguments, env=_GIT).decode()


@contextlib.contextmanager
def demo_repository(keep: Path | None = None) -> Iterator[DemoRepository]:
    if importlib.util.find_spec("torch") is None:
        raise TrainpaceError("the demo trains with PyTorch; install it with: pip install torch")
    if keep and keep.exists() and (not keep.is_dir() or any(keep.iterdir())):
        raise TrainpaceError(f"{keep} is not an empty folder")
    with (
        unwinding_on_termination(),
        tempfile.TemporaryDirectory(prefix="trainpace-demo-") as scratch,
    ):
        folder = (keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        yield DemoRepository(folder, kept=keep is not None)
