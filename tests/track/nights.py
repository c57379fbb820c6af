"""Histories for the tests, stored as a user's import would store them."""

from datetime import UTC, datetime, timedelta

import numpy as np

from trainpace.importers.importing import import_paths
from trainpace.model.machine import Machine
from trainpace.model.run import Context, Run, Series
from trainpace.store.database import Location
from trainpace.store.rows import StoredRun
from trainpace.store.store import Store

FIRST_NIGHT = datetime(2024, 1, 1, 2, tzinfo=UTC)
UNITS = {"step_time": "s", "throughput": "samples/s", "memory": "MiB", "host_memory": "MiB"}
UNITS["host_syncs"] = "/step"


def commit_of(night):
    return f"c{night:04}" + "ab" * 17 + "c"


def noisy(levels, lengths=1, noise=0.004, seed=0):
    values = np.repeat(np.array(levels, float), lengths)
    return (values * (1 + noise * np.random.default_rng(seed).normal(size=len(values)))).tolist()


def rows(values, case="net", metric="step_time", start=0, commits=None, machine="", unit=None):
    """None is a crash."""
    for index, value in enumerate(values):
        night = start + index
        time = (FIRST_NIGHT + timedelta(days=night)).isoformat()
        commit = commits[index] if commits else commit_of(night)
        number, status = ("", "failed") if value is None else (value, "ok")
        given = UNITS.get(metric, "") if unit is None else unit
        yield f"{time},{commit},{case},{metric},{number},{given},{status},{machine}\n"


def store(project, *series):
    file = project.folder.parent / "history.csv"
    lines = [line for one in series for line in one]
    file.write_text("time,commit,case,metric,value,unit,status,machine\n" + "".join(lines))
    import_paths([file], project.options())


def store_runs(project, nights, case="net", start=0):
    """Each night is a mapping of metrics to a number or a curve, and settings for its Context."""
    entries = []
    for night, (metrics, settings) in enumerate(nights, start):
        found = {}
        for name, given in metrics.items():
            curve = np.atleast_1d(np.array(given, float))
            unit = UNITS.get(name, "")
            found[name] = Series(unit, "lower", np.arange(len(curve)), curve, value=curve[-1])
        context = {
            "time": FIRST_NIGHT + timedelta(days=night),
            "machine": Machine(gpu="V100", gpus=1),
            "commit": commit_of(night),
            "mainline": True,
        }
        run = Run(case, "ok", found, first_step=0, last_step=len(curve) - 1)
        entries.append(StoredRun(run, Context(**context | settings)))
    Store(Location.of(str(project / ".trainpace"))).add(entries)
