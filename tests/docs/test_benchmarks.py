"""The benchmarks take too long to run here, but a rename must not leave one unable to start."""

import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
SCRIPTS = sorted({*BENCHMARKS.glob("*.py"), *BENCHMARKS.glob("*/__main__.py")})
SCRIPTS.remove(BENCHMARKS / "cost.py")  # only the others use it


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(BENCHMARKS)))
def test_it_imports_and_its_figures_have_a_place_in_the_manual(script, monkeypatch):
    if script.name in ("dashboard.py", "picture.py"):
        pytest.importorskip("playwright")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", Mock())  # only plots need it
    monkeypatch.syspath_prepend(script.parent)
    try:
        runpy.run_path(str(script))
    finally:  # two folders have a module of the same name
        for sibling in script.parent.glob("[!_]*.py"):
            sys.modules.pop(sibling.stem, None)
    name = script.parent.name if script.name == "__main__.py" else script.name
    assert name in (BENCHMARKS / "README.md").read_text()
