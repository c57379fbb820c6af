"""Runs at the start of every Python that a launch starts, which may be as old as 3.8.

It makes `trainpace.probe` importable, hooks a framework's steps once the job imports it, and keeps
a revision from importing another checkout's code, whichever way that got onto the import path. It
also puts a side's layer of packages in front, and logs what the job imports.
"""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_HOOKS = "_trainpace_hooks"  # trainpace/hooks, by a name that no other trainpace can hide
# Once one of these modules has been imported, it is given to a function in a file of the hooks.
_PATCHES = {
    "torch": ("pytorch", "patch"),
    "keras": ("keras", "patch"),
    "jax": ("jax", "patch"),
    "jax.experimental.pjit": ("jax", "patch_pjit"),
    "paddle": ("paddle", "patch"),
}
if os.environ.get("TRAINPACE_HOOK_PROFILE"):
    _PATCHES["torch._dynamo.convert_frame"] = ("pytorch_profiling", "patch_dynamo")


def _under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def _installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


class Probe:
    """Finds trainpace where the launch's environment has none of its own."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "trainpace":
            return None
        return importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])


def _find_after(finder: Any, name: str, path: Any, target: Any) -> ModuleSpec | None:
    """What the finders that come after this one find."""
    if finder not in sys.meta_path:
        return None
    for other in sys.meta_path[sys.meta_path.index(finder) + 1 :]:
        spec = other.find_spec(name, path, target) if hasattr(other, "find_spec") else None
        if spec is not None:
            return spec
    return None


class FrameworkFinder:
    """Asks the other finders, and has a framework patched as soon as it has been imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = _find_after(self, name, path, target) if name in _PATCHES else None
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class PatchingLoader:
    """Stands in for a module's loader until the module runs, which finds its own in place."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        try:
            guarded = _hooks("loop").guarded
        except Exception:  # in a Python too old for the hooks, the log is the clock
            return
        file, function = _PATCHES[name]
        guarded(lambda: getattr(_hooks(file), function)(sys.modules.get(name, module)))()


def _hooks(file: str) -> Any:
    if _HOOKS not in sys.modules:
        spec = importlib.machinery.ModuleSpec(_HOOKS, None, is_package=True)
        spec.submodule_search_locations = [os.path.join(_PACKAGE, "hooks")]
        sys.modules[_HOOKS] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_HOOKS}.{file}")


class RevisionFinder:
    """Asks the other finders, and moves what they find in a foreign checkout to this one."""

    def __init__(self, trees: dict[str, Any]) -> None:
        self.root: str = trees["root"]
        self.foreign: list[str] = sorted(trees["foreign"], key=len, reverse=True)
        self.packages: dict[str, str] = trees["packages"]

    def moved(self, path: str) -> str | None:
        """The same place in this revision, for a path in a foreign checkout."""
        is_ours = _under(path, _HERE) or _under(path, os.path.join(_PACKAGE, "hooks"))
        if _under(path, self.root) or _installed(path) or is_ours:
            return None
        for folder in self.foreign:
            if _under(path, folder):
                # A Python that is installed inside the checkout is no part of the project.
                inside = sys.base_prefix != folder and _under(sys.base_prefix, folder)
                if inside and _under(path, sys.base_prefix):
                    return None
                return self.root + path[len(folder) :]
        return None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = _find_after(self, name, path, target)
        return spec and self.redirect(name, spec)

    def redirect(self, name: str, spec: ModuleSpec) -> ModuleSpec | None:
        if not spec.has_location or spec.origin is None:
            return spec
        if name in self.packages and _installed(spec.origin):
            return importlib.machinery.PathFinder.find_spec(name, [self.packages[name]]) or spec
        moved = self.moved(spec.origin)
        if moved is None:
            return spec
        if not os.path.exists(moved):
            raise ModuleNotFoundError(
                f"No module named {name!r} in this revision. trainpace does not let it import "
                f"{spec.origin} from another checkout; if that file is built or ignored by git, "
                "add `setup` or `link` to the suite",
                name=name,
            )
        return importlib.util.spec_from_file_location(name, moved)


class ImportLogger:
    """Asks the other finders, and logs where each top-level module is loaded from.

    A launch is usually killed, so each line is written at once. `execute/imports.py` reads them.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        self._missing: set[tuple[str, int]] = set()
        self._log("path", *map(os.path.abspath, sys.path))
        atexit.register(self._log_libraries)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # Only an import holds the module's lock. Frameworks ask after many that they never load.
        is_import = name in getattr(sys.modules["_frozen_importlib"], "_module_locks", [name])
        is_import |= name in getattr(sys, "orig_argv", ())  # python -m takes none
        # A failing import may be in every step, where looking twice would add to its cost.
        attempt = name, len(sys.path)
        if isinstance(path, list) or not is_import or attempt in self._missing:
            return None  # a namespace package's path is no list
        spec = _find_after(self, name, path, target)
        if spec is None:
            self._missing.add(attempt)
        elif spec.has_location and spec.origin:
            file = folder = os.path.abspath(spec.origin)
            for _ in range(name.count(".") + 1 + (spec.submodule_search_locations is not None)):
                folder = os.path.dirname(folder)
            if _installed(file) or not _under(file, os.path.dirname(os.__file__)):
                self._log("path", folder)
                self._log("file", file)
        return spec

    def _log_libraries(self) -> None:
        try:
            with open("/proc/self/maps", "rb") as maps:
                paths = {line[line.find(b"/") : -1] for line in maps if b"-packages/" in line}
        except OSError:
            return
        self._log("file", *map(os.fsdecode, paths))

    def _log(self, kind: str, *paths: str) -> None:
        try:
            descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, os.fsencode("".join(f"{kind} {path}\n" for path in paths)))
            finally:
                os.close(descriptor)
        except OSError:
            return


def _add_layer(layer: str, over: list[str]) -> None:
    """Before the folders that it lies `over`. A Python of another environment does not get it."""
    import site

    python = "python{}.{}".format(*sys.version_info) + "t" * ("t" in sys.abiflags)
    packages = os.path.join(layer, "lib", python, "site-packages")
    places = [
        place
        for place, entry in enumerate(sys.path)
        if (os.path.realpath(entry) in over if over else _installed(entry))
    ]
    if places and os.path.isdir(packages):
        count = len(sys.path)
        site.addsitedir(packages)
        sys.path[places[0] :] = sys.path[count:] + sys.path[places[0] : count]


def _install() -> None:
    if any(type(finder).__name__ == "Probe" for finder in sys.meta_path):
        return
    sys.meta_path.append(Probe())
    if os.environ.get("TRAINPACE_LAYER"):
        layer, *over = os.environ["TRAINPACE_LAYER"].split("\n")
        _add_layer(layer, over)
    if os.environ.get("TRAINPACE_TREES"):
        import json

        finder = RevisionFinder(json.loads(os.environ["TRAINPACE_TREES"]))
        for index, entry in enumerate(sys.path):
            moved = finder.moved(entry)
            if moved and os.path.exists(moved):
                sys.path[index] = moved
        sys.meta_path.insert(0, finder)
    if os.environ.get("TRAINPACE_HOOK_SOCKET"):
        sys.meta_path.insert(0, FrameworkFinder())
    if os.environ.get("TRAINPACE_IMPORT_LOG"):
        sys.meta_path.insert(0, ImportLogger(os.environ["TRAINPACE_IMPORT_LOG"]))


def _run_shadowed() -> None:
    """This file hides any sitecustomize that the environment has, so run that one too."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_install()
if __name__ == "sitecustomize":
    _run_shadowed()
