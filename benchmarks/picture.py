"""Makes the README's picture, from real training at each commit of a small repository.

    python benchmarks/picture.py FOLDER [docs/dashboard.png]

One commit slows a stock script down, and the last two break another. FOLDER keeps the repository
and its store, and if it exists already, only the picture is taken.
"""

import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support.browsing import Tab, chromium  # noqa: E402
from support.dashboards import serving  # noqa: E402
from support.project import Project  # noqa: E402

STOCK = ROOT / "benchmarks/real/stock"
COMMITS, SLOWER_AT, BROKEN_AT = 30, 20, 28
SUITE = """
[benchmark.mnist]
command = "python epoch_train.py"
steps = 150

[benchmark.transfer]
command = "python transfer.py"
steps = 200
"""
_OPTIMIZER = "optimizer = torch"
_LOADING = """pretrained = model.state_dict()
model.append(nn.Linear(10, 10))
model.load_state_dict(pretrained)
"""


def make_history(project: Project) -> None:
    edits = json.loads((STOCK / "cases.json").read_text())
    (slowing,) = (edit["replace"] for edit in edits if edit["script"] == "epoch_train.py")
    files = {name: (STOCK / name).read_text() for name in ("common.py", "epoch_train.py")}
    files["transfer.py"] = (ROOT / "src/trainpace/measure/demo_train.py.txt").read_text()
    files |= {"trainpace.toml": SUITE, ".gitignore": "__pycache__\n"}
    for number in range(COMMITS):
        subject = f"Update the notes ({number})"
        if number == SLOWER_AT:
            subject = "Track the accuracy"
            files["epoch_train.py"] = files["epoch_train.py"].replace(*slowing)
        elif number == BROKEN_AT:
            subject = "Add a head"
            files["transfer.py"] = files["transfer.py"].replace(_OPTIMIZER, _LOADING + _OPTIMIZER)
        project.commit(files | {"NOTES.md": subject})
        project.git("commit", "--amend", "-m", subject)
        if number != SLOWER_AT:  # as on a day with two commits, so that the search has work
            print(project.cli("run").stdout.partition("\n")[0], flush=True)
    print(project.cli("check", "--bisect").stdout)


def main(folder: str, picture: str = str(ROOT / "docs/dashboard.png")) -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "ci", f"GIT_{role}_EMAIL": "ci@example.invalid"}
    project = Project(Path(folder).resolve())
    if not (project / ".git").exists():
        make_history(project)
    with serving(project) as home, chromium() as browser:
        page = Tab(browser, home, viewport={"width": 1200, "height": 842}).open()
        page.screenshot(path=picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
