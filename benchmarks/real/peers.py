"""Where the true cause comes in a plain diff of two py-spy profiles, or of two profiler tables.

Each side runs alone. py-spy attaches once the side is steady, and its shares of the samples are
scaled by the step time that trainpace measured, which a user would have to find too.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from installations import HERE
from plans import Trial
from running import variables

from trainpace.execute.environment import free_ports

_SECONDS, _RATE = 5, 500
_PATIENCE = 60  # seconds for a script to make the profiler's steps
_WITHOUT_TORCH = ("jax_train.py",)


def ranks(trial: Trial, python: Path, environments: tuple[str, str] | None, report: dict) -> dict:
    """None where no row that grew matches."""
    results = {result["metric"]: result for result in report["results"]}
    tables: dict[str, list[Counter]] = {}
    for index, side in enumerate(("base", "head")):
        files = trial.files | (trial.edits if index else {})
        env = variables(Path(environments[index], "bin/python") if environments else python)
        start_up, step = (results[name][side] for name in ("startup_time", "step_time"))
        own, total = _py_spy(files, env, python.with_name("py-spy"), start_up, step)
        found = {"py-spy, own": own, "py-spy, total": total}
        found |= {} if trial.case in _WITHOUT_TORCH else {"torch.profiler": _profiler(files, env)}
        for name, table in found.items():
            tables.setdefault(name, []).append(table)
    grown = {name: (head - base).most_common() for name, (base, head) in tables.items()}
    return {
        name: next((n for n, (row, _) in enumerate(rows, 1) if re.search(trial.cause, row)), None)
        for name, rows in grown.items()
    }


@contextlib.contextmanager
def _running(files: dict[str, str], env: dict[str, str]) -> Iterator[subprocess.Popen]:
    command = tomllib.loads(files["trainpace.toml"])["benchmark"]["train"]["command"]
    command = command.replace("{port}", str(free_ports(1)[0])).split()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=folder, env=env, process_group=0, **quiet) as job:
            try:
                yield job
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGTERM)


def _py_spy(
    files: dict[str, str], env: dict[str, str], py_spy: Path, start_up: float, step: float
) -> tuple[Counter, Counter]:
    """Seconds per step in each function alone, and with its callees."""
    with _running(files, env) as job, tempfile.NamedTemporaryFile("r") as file:
        time.sleep(start_up + 1)
        flags = ["--format=raw", "--nolineno", "--subprocesses", "--nonblocking"]
        flags += [f"--duration={_SECONDS}", f"--rate={_RATE}", f"--pid={job.pid}"]
        subprocess.run([py_spy, "record", *flags, "-o", file.name], check=True, capture_output=True)
        lines = [line.rpartition(" ") for line in Path(file.name).read_text().splitlines()]
    own, total, samples = Counter(), Counter(), sum(int(count) for _, _, count in lines)
    for stack, _, count in lines:
        frames = [frame for frame in stack.split(";") if not frame.startswith("process ")]
        own.update(dict.fromkeys(frames[-1:], int(count) / samples * step))
        total.update(dict.fromkeys(frames, int(count) / samples * step))
    return own, total


def _profiler(files: dict[str, str], env: dict[str, str]) -> Counter:
    """Each operator's own time. It is empty if no optimizer of PyTorch's takes steps."""
    with tempfile.NamedTemporaryFile("r") as file:
        env = env | {"PYTHONPATH": str(HERE / "profiled"), "TABLE": file.name}
        with _running(files, env) as job, contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(_PATIENCE)
        return Counter(json.loads(file.read() or "{}"))
