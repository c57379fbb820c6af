import shutil
import sys
from pathlib import Path

import pytest
from support.wheels import Environment, Index

LAUNCHER = {
    "{info}/entry_points.txt": "[console_scripts]\nlaunch = pace:main\n",
    "pace/__init__.py": (
        "import subprocess, sys\n"
        "SECONDS = %s\n"
        "def main():\n"
        "    sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))\n"
    ),
}


@pytest.fixture(scope="session")
def _index(tmp_path_factory):
    """`pace` is slow from 1.5 on. It needs `heavy`, which stands for PyTorch and is on no index."""
    index = Index(tmp_path_factory.mktemp("index"))
    needs = ["Requires-Dist: heavy"]

    def pace(version, seconds, fields=needs, **marks):
        files = {path: text.replace("%s", str(seconds)) for path, text in LAUNCHER.items()}
        return index.add("pace", version, fields=fields, files=files, **marks)

    for version in ("1.0", "1.1", "1.2"):
        pace(version, 0.1)
    pace("1.3", 0.2, yanked=True)
    pace("1.4rc1", 0.2)
    pace("1.4.1", 0.2, [*needs, "Requires-Python: <3"])
    for version in ("1.5", "1.6", "2.0"):
        pace(version, 0.2)
    pace("3.0", 0.2, ["Requires-Dist: other<1"])
    index.add("fragile", "1.0")
    index.add("fragile", "1.1", fields=["Requires-Dist: nowhere"])
    index.add("fragile", "1.2", seconds="1 / 0")
    index.add("fragile", "1.3", 0.2)
    for version in ("1.0", "2.0"):
        index.add("other", version, 0.0)
        index.add("docs-tool", version)
        index.add("core", version, 0.0 if version == "1.0" else 0.1)
        index.add("plugin", version, 0.0, [f"Requires-Dist: core=={version}"])
    index.heavy = Index(tmp_path_factory.mktemp("private")).add("heavy", "1.0", 0.0)
    return index


@pytest.fixture
def index(_index, monkeypatch):
    if not shutil.which("uv", path=Path(sys.executable).parent):
        pytest.skip("uv is not installed")
    _index.use(monkeypatch)
    return _index


@pytest.fixture
def environment(index, tmp_path, monkeypatch, request):
    """Active, with `pace` 1.0. A test may ask for "pip" as its installer, which is slower."""
    wheels = [index.heavy, index.wheels["pace", "1.0"]]
    made = Environment(tmp_path / "my env", wheels, getattr(request, "param", "uv") == "pip")
    script = made.folder / "bin/launch"
    script.write_text(
        f"#!/bin/sh\n'''exec' \"{made.python}\" \"$0\" \"$@\"\n' '''\nimport pace\npace.main()\n"
    )
    script.chmod(0o755)
    return made.activate(monkeypatch)
