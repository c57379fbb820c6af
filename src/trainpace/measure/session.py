"""What every measuring command holds while it runs: the store, and a pool of nodes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from trainpace.cluster.ray_start import connected
from trainpace.cluster.slurm import SlurmPool
from trainpace.dependencies.layers import Layers
from trainpace.execute.cleanup import clear_abandoned, scratch_folder, unwinding_on_termination
from trainpace.execute.environment import site_environment
from trainpace.execute.host import python_of
from trainpace.execute.job import Pool
from trainpace.execute.local import LocalExecutor, LocalPool
from trainpace.measure.task import Checkout, Recorder, Variant
from trainpace.model.case import Case, fill_command
from trainpace.model.errors import TrainpaceError
from trainpace.model.options import Options
from trainpace.repo import venv
from trainpace.repo.builds import BuildCache
from trainpace.repo.occasion import current_occasion
from trainpace.store.database import ignore_itself
from trainpace.store.store import RunQueue, create_store
from trainpace.suite.project import Project


class Session:
    """One command's resources. `stack` gives them back when it ends."""

    def __init__(self, project: Project, options: Options, stack: contextlib.ExitStack) -> None:
        self.project, self.options, self.stack = project, options, stack
        adds_packages = list(options.base_with) != list(options.head_with)
        self.occasion = replace(current_occasion(project.repo), adds_packages=adds_packages)
        self.store = create_store(options, project.root)
        stack.callback(self.store.trim_logs)
        self._queue = stack.enter_context(contextlib.closing(RunQueue(self.store)))
        logs = self.store.location.logs
        clear_abandoned()
        clear_abandoned(logs)
        self.pool: Pool = options.pool or stack.enter_context(
            open_pool(options.on, options.address, logs, options.machine, options.progress.say)
        )
        self.executor = LocalExecutor(logs, options.machine)  # here, whatever the pool is
        self.machine = self.executor.machine()
        self._caches: dict[str, Path] = {}
        self._layers: dict[str, Layers] = {}

    @functools.cached_property
    def cache(self) -> BuildCache:
        folder = self.options.cache_place(self.project.root)
        if not self.options.cache_dir:
            ignore_itself(folder.parent)
        return BuildCache(folder)

    @functools.cached_property
    def scratch(self) -> Path:
        """For this command's work trees and environments."""
        return self.stack.enter_context(self.cache.scratch())

    def layers(self, variant: Variant) -> Layers:
        """Those over the environment of the Python that its command starts."""
        case, site = variant.case, variant.checkout.environment
        command = fill_command(case.command, case.params)[0]
        python = python_of(command, site.folder, site_environment(site, case.env)) or sys.executable
        if python not in self._layers:
            described = venv.describe(python, self.project.root, self.project.package)
            scratch = self.scratch / f"python{len(self._layers)}"
            folder = self.options.folder
            self._layers[python] = Layers(described, self.cache, self.stack, folder, scratch)
        return self._layers[python]

    def recorder(self) -> Recorder:
        return Recorder(self._queue.add, self.machine)

    def variant(self, case: Case, checkout: Checkout) -> Variant:
        """For a comparison. A side keeps its compilers' caches, so that it compiles once."""
        side = checkout.side.name
        if side not in self._caches:
            self._caches[side] = self.stack.enter_context(scratch_folder())
        return Variant(case, checkout, self._caches[side])


@contextlib.contextmanager
def open_session(project: Project, options: Options) -> Iterator[Session]:
    if options.cluster:  # measuring here instead would be a wrong answer
        raise TrainpaceError("a cloud cluster is brought up only by the command line's --cluster")
    with unwinding_on_termination(), contextlib.ExitStack() as stack:
        yield Session(project, options, stack)


@contextlib.contextmanager
def open_pool(
    on: str, address: str | None, logs: Path, label: str, say: Callable[[str], None]
) -> Iterator[Pool]:
    """Open it in the main thread. Leaving the block gives back all that the pool took."""
    if address and on != "ray":
        raise TrainpaceError("--address names a Ray cluster; add --on ray")
    if on == "local":
        yield LocalPool(logs, label)
    elif on == "slurm":
        with contextlib.closing(SlurmPool(logs, label, say)) as slurm:
            yield slurm
    elif on == "ray":
        with connected(address, say) as is_private:
            from trainpace.cluster.ray_pool import RayPool  # Ray is an extra

            with contextlib.closing(RayPool(logs, label, say, is_private)) as pool:
                yield pool
    else:
        raise TrainpaceError(f"--on must be local, ray or slurm, not '{on}'")
