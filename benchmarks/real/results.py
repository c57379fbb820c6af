"""The results file, which has one measurement on each line, as JSON."""

import json
from datetime import UTC, datetime
from pathlib import Path

TREE, RELEASE = "tree", "release"
_IDENTITY = ("command", "case", "repeat", "version", "flags", "tree_flags")


class Results:
    """A later record stands in for an earlier one of the same measurement."""

    def __init__(self, file: Path) -> None:
        self._file = file
        lines = file.read_text().splitlines() if file.exists() else []
        self._latest = {_key(record): record for record in map(json.loads, lines)}

    @property
    def records(self) -> list[dict]:
        return list(self._latest.values())

    def find(self, identity: dict) -> dict | None:
        return self._latest.get(_key(identity))

    def add(self, record: dict) -> dict:
        record = record | {"time": datetime.now(UTC).isoformat(timespec="seconds")}
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a") as file:
            file.write(json.dumps(record) + "\n")
        self._latest[_key(record)] = record
        return record


def _key(record: dict) -> tuple:
    return tuple(map(record.get, _IDENTITY))
