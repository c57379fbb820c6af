"""Where a run is measured: the hardware, and the folder and environment of its command."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    """A hardware class. Host names are left out: CI runners get a new one for every job."""

    cpu: str = ""
    cpus: int = 0
    memory_mib: int = 0
    gpu: str = ""
    gpus: int = 0
    driver: str = ""
    system: str = ""
    label: str = ""  # from --machine, or from an imported file
    # The hardware's name by the older rule, which took every Arm CPU for its architecture and
    # counted all of a host's GPUs. Empty in a run that was itself named by that rule, or imported.
    former_name: str = ""

    @property
    def name(self) -> str:
        """Runs are comparable over time only when this is equal."""
        if self.label:
            return self.label
        parts = [(self.cpus, self.cpu), (self.gpus, self.gpu)]
        return ", ".join(f"{count}× {model}" for count, model in parts if count) or "unknown"

    def was(self, earlier: "Machine") -> bool:
        """Whether the other is what the older rule made of this hardware."""
        return not earlier.former_name and self.former_name == replace(earlier, label="").name


@dataclass(frozen=True)
class Usage:
    """What a cloud cluster was paid for, in node-minutes."""

    setup: float  # starting, installing and stopping
    measuring: float


@dataclass(frozen=True)
class RunEnvironment:
    """Where one side's commands run, and what their Python imports."""

    folder: Path
    venv: Path | None = None  # its programs come first on PATH
    # Other checkouts of the same project. What Python would import from them (an editable
    # install, PYTHONPATH) it imports from the same place under `root` instead.
    root: Path | None = None
    foreign: tuple[Path, ...] = ()
    # Installed copies of the project's packages, and the folder to import each from instead.
    packages: Mapping[str, Path] = field(default_factory=dict)
    layer: Path | None = None  # packages that come before the environment's own
    # The real paths of the folders that it was installed over. With none, any Python gets it.
    below_layer: tuple[str, ...] = ()
