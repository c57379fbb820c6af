"""What the comparisons run with: two versions of trainpace, and the frameworks' environments."""

import compileall
import hashlib
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

from results import RELEASE, TREE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FRAMEWORKS = (
    *("torch==2.13.0", "transformers", "accelerate", "datasets", "lightning"),
    *("keras", "jax", "tensorboard", "py-spy"),
)


@dataclass(frozen=True)
class Version:
    """A copy of trainpace's source, with its bytecode compiled as an installed package's is."""

    name: str
    folder: Path  # for PYTHONPATH
    source: str  # the revision, or a digest of this tree's files

    @staticmethod
    def of_tree(folder: Path) -> "Version":
        """The tree may be edited while the copy is measured."""
        shutil.copytree(ROOT / "src", folder, ignore=shutil.ignore_patterns("__pycache__"))
        digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.rglob("*.py")))))
        compileall.compile_dir(folder, quiet=1)
        return Version(TREE, folder, digest.hexdigest()[:7])

    @staticmethod
    def of_revision(revision: str, folder: Path) -> "Version":
        command = ["git", "archive", revision, "src"]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"git cannot read src/ at {revision}")
        folder.mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        compileall.compile_dir(folder, quiet=1)
        return Version(RELEASE, folder / "src", revision)


def framework_python(given: Path | None, cache: Path) -> Path:
    """The one that was given, as an interpreter or its environment, or else one that is built."""
    if given:
        python = given / "bin/python" if given.is_dir() else given
        if not python.is_file():
            sys.exit(f"there is no Python at {python}")
        return python.absolute()  # to resolve the link would be to leave its environment
    home = cache / "frameworks"
    if not (home / "ready").exists():
        venv.create(home, symlinks=True, with_pip=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", *FRAMEWORKS], check=True)
        (home / "ready").touch()
    return home / "bin/python"


def regression_environments(python: Path, folder: Path, script: str) -> tuple[str, str]:
    """The base's and the head's, which are built if the folder lacks them."""
    command = [python, HERE / "regressions/environments.py", folder, script]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    name = folder.resolve() / Path(script).stem
    return f"{name}-base", f"{name}-head"
