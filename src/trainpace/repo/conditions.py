"""What a build depends on besides the project's files."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path

from trainpace.model.case import Command, command_text
from trainpace.model.machine import Machine
from trainpace.model.packages import normalised_name
from trainpace.model.secrets import HIDDEN, redact
from trainpace.repo.distributions import editable_source, origin_of
from trainpace.repo.venv import Interpreter, import_folders, is_python_script

# Any variable may steer a build, so all count but these, which tell one shell or job from the next.
_SESSION_VARIABLES = (
    # Shells, terminals, editors and logins
    r"_|__.*|(?:OLD)?PWD|SHELL|\w*SHLVL|PS\d|\w*PROMPT\w*|HIST(?:FILE|SIZE|FILESIZE|CONTROL)|MAIL",
    r"(?:COLOR)?TERM|TERM(?:INAL|INFO|CAP)?(?:_.*)?|COLUMNS|LINES|\w*COLORS?|COLORFGBG|\w*_TTY",
    r"LANG(?:UAGE)?|LC_.*|TZ|TMP(?:DIR)?|TEMP|HOST(?:NAME)?|\w*PAGER|\w*EDITOR|VISUAL|BROWSER",
    r"\w*DISPLAY|XAUTHORITY|WINDOW(?:ID)?|STY|TMUX.*|SESSION_MANAGER|JOURNAL_STREAM|MOTD_SHOWN",
    r"(?:SSH|SUDO|XDG|DBUS|SYSTEMD|GNOME|VTE|KONSOLE|KITTY|ITERM|ALACRITTY|WEZTERM|WT|WSL)_.*",
    r"(?:VSCODE|ZELLIJ|STARSHIP|ATUIN|DIRENV|_?P9K|XPC|FNM|JPY|PYTEST)_.*|_ModuleTable.*",
    r"\w*ASKPASS|GIT_CONFIG_.*|GIT_(?:AUTHOR|COMMITTER)_.*|TRAINPACE_.*|SECURITYSESSIONID",
    # The ids of runs and the addresses of agents, under any service's prefix
    r"(?:\w*_)?(?:RUN|JOB|BUILD|TASK|PIPELINE|WORKFLOW|SESSION|INVOCATION|TRACE|REQUEST)"
    r"_?(?:ID|UUID|NUM|NUMBER|URL|ATTEMPT)|\w*_(?:PID|SOCK|SOCKET)|TRACEPARENT|TRACESTATE",
    # CI services
    r"(?:GITHUB|RUNNER|ACTIONS|INPUT|GITLAB|BUILDKITE|CIRCLE|TRAVIS|BITBUCKET|DRONE|CODEBUILD)_.*",
    r"CI_(?:COMMIT|JOB|PIPELINE|MERGE_REQUEST|EXTERNAL_PULL_REQUEST|RUNNER|PROJECT|SERVER|NODE"
    r"|CONCURRENT|ENVIRONMENT|REGISTRY|REPOSITORY|DEPLOY|DEPENDENCY_PROXY|OPEN_MERGE|BUILDS)_.*",
    r"(?:JENKINS|HUDSON)_.*|CHANGE_.*|RUN_\w+_URL|JOB_\w*(?:NAME|URL)|BUILD_(?:TAG|DISPLAY_NAME)",
    r"GIT_(?:\w*COMMIT|\w*BRANCH)|BRANCH_NAME|EXECUTOR_NUMBER|NODE_(?:NAME|LABELS)|WORKSPACE(?:_TMP)?",
    r"(?:AGENT|SYSTEM_(?:JOB|PLAN|TIMELINE|TASK|PULLREQUEST|PIPELINE)[A-Z]*)(?:_.*)?",
    r"BUILD_(?:BUILD|SOURCE|REQUESTED|QUEUED|CONTAINER|REASON)\w*",
    # Schedulers and clouds. The model of the GPUs that a job sees counts, but not their numbers.
    r"(?:SLURMD?|SRUN|PBS|LSB|PMIX?|KUBERNETES|POD|ECS|AWS_CONTAINER|AWS_BATCH)_.*",
    r"\w*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|AWS_ACCESS_KEY_ID|AWS_\w*EXPIRATION",
)
_SESSION = re.compile("|".join(_SESSION_VARIABLES))
# PATH counts by the programs that it holds, and `setup` gets a VIRTUAL_ENV of its own.
_COUNTED_OTHERWISE = ("PATH", "VIRTUAL_ENV")

# The system's folders hold every program there is, so only its build tools count.
_SYSTEM_FOLDER = re.compile(r"(?:/usr|/snap)?/s?bin|/usr/games|/mnt/[a-z]/.*")
_BUILD_TOOL = re.compile(
    r"(?:.*-)?(?:g?cc|[cg]\+\+|cpp|clang(?:\+\+)?|gfortran|nvcc|hipcc|icp?x|mpi(?:cc|cxx)|as"
    r"|ld(?:\.\w+)?|[cg]?make|ninja|meson|bazel|ccache|rustc|cargo|go|javac|protoc|swig)(?:-[\d.]+)?"
)
_PROGRAM_START = 1 << 16  # bytes; all of most scripts, and the build id of a compiled program

# A linked folder may be a data set, so the look at it is bounded to a second or two.
_MAX_PATHS = 100_000
_MAX_HASHED_BYTES = 256 << 20
_NEVER_READ = re.compile(r"__pycache__|\.git|\.trainpace|.*\.egg-info")
# In a RECORD, scripts and bytecode hold the environment's own path, and the rest how it came.
_WRITTEN_BY_INSTALLER = re.compile(r"\.\./|.*\.pyc,|[^/]*\.dist-info/")


def of_machine(machine: Machine, caller: Interpreter, root: Path, project: str) -> dict[str, str]:
    """By the names that a message gives them. `project` is the name of root's own package."""
    # A compiler may be told to build for the processor or the GPU that it finds.
    hardware = [platform.system(), platform.machine(), machine.cpu, machine.gpu]
    return {
        "the machine": digest([*hardware, platform.libc_ver()]),
        "Python": caller.build,
        "Python's packages": digest(sorted(_packages(caller, root, project))),
        "the programs on PATH": digest(sorted(_programs_on_path(caller))),
    }


def of_command(command: Command, root: Path) -> dict[str, str]:
    """The caller's variables, and the programs that they or the command name.

    A secret does not count, since it is renewed from job to job and must not be kept.
    """
    text = command_text(command)
    expanded = set(re.findall(r"\$\{?(\w+)", text))
    counted = {
        name: value
        for name, value in os.environ.items()
        if name not in _COUNTED_OTHERWISE
        and (not _SESSION.fullmatch(name) or (name in expanded and name != "PWD"))
    }
    # The checkout may be somewhere else in the next job.
    values = {name: redact(value).replace(str(root), "{root}") for name, value in counted.items()}
    variables = {name: value for name, value in values.items() if value != HIDDEN}
    words = set(re.findall(r"[\w./+-]+", " ".join([text, *map(counted.__getitem__, variables)])))
    paths = (shutil.which(word) for word in words if word.startswith("/") or "/" not in word)
    programs = [Path(path) for path in paths if path and not is_python_script(Path(path))]
    return {
        **variables,
        "a program that setup names": digest(sorted(map(_identify_program, programs))),
    }


def fingerprint(paths: Iterable[Path]) -> str:
    """Of files and folders, wherever they are. Links are followed.

    The smallest files are read, and the rest are known by their size and time of change.
    """
    files: dict[str, tuple[Path, os.stat_result]] = {}
    queue, entered = deque((path.name, path) for path in paths), set()
    paths_left = _MAX_PATHS
    while queue:
        name, path = queue.popleft()
        with contextlib.suppress(OSError):  # what cannot be read here, setup cannot read either
            if path.is_file():
                files[name] = path, path.stat()
            elif paths_left > 0 and path.is_dir() and path.resolve() not in entered:
                entered.add(path.resolve())
                listed = (child.name for child in path.iterdir())
                children = sorted(filterfalse(_NEVER_READ.fullmatch, listed))[:paths_left]
                queue += ((f"{name}/{child}", path / child) for child in children)
                paths_left -= len(children)
    states, bytes_left = {}, _MAX_HASHED_BYTES
    for name in sorted(files, key=lambda name: (files[name][1].st_size, name)):
        path, status = files[name]
        states[name] = f"{status.st_size} {status.st_mtime_ns}"
        bytes_left -= status.st_size
        if bytes_left >= 0:
            with contextlib.suppress(OSError), path.open("rb") as file:
                states[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(states)


def downloaded(site: Path) -> dict[str, str]:
    """The release of each package that `setup` took from an index or a repository."""
    releases = {}
    for package in importlib.metadata.distributions(path=[str(site)]):
        origin = origin_of(package)
        if not origin.get("url", "").startswith("file:"):
            releases[_package_name(package)] = f"{package.version} {origin.get('vcs_info', '')}"
    return releases


def _packages(caller: Interpreter, root: Path, project: str) -> Iterator[str]:
    """All that the caller's Python can import, but for the project, of which a side has its own."""
    folders = [Path(path) for path in caller.paths if not Path(path).is_relative_to(root)]
    installed = set()
    for package in importlib.metadata.distributions(path=caller.sites):
        lines = (package.read_text("RECORD") or "").splitlines()
        installed |= {line.partition(",")[0].partition("/")[0] for line in lines}
        source, name = editable_source(package), _package_name(package)
        if name == project or (source and source.is_relative_to(root)):
            continue
        # An editable install that is a finder's code, and not a plain path, is not on sys.path.
        if source and any(".py," in line and "/" not in line.split(",")[0] for line in lines):
            folders += import_folders(source)
        yield f"{name} {package.version} {digest([]) if source else files_digest(lines)}"
    loose = [path for site in caller.sites for path in _modules(Path(site))]
    loose = [path for path in loose if path.name not in installed]
    loose += [path for folder in dict.fromkeys(folders) for path in _modules(folder)]
    yield from (fingerprint([path]) for path in loose)
    # conda installs compilers and libraries too, which Python knows nothing of.
    yield from (path.name for path in Path(caller.base_prefix).glob("conda-meta/*.json"))


def files_digest(record: Iterable[str]) -> str:
    """The hashes in the lines of a RECORD tell two builds of one version apart."""
    return digest(sorted(line for line in record if not _WRITTEN_BY_INSTALLER.match(line)))


def _package_name(package: importlib.metadata.Distribution) -> str:
    return normalised_name(package.name or "")


def _modules(folder: Path) -> list[Path]:
    packages = (path.parent for path in folder.glob("*/__init__.py"))
    return [*packages, *folder.glob("*.py"), *folder.glob("*.so")]


def _programs_on_path(caller: Interpreter) -> Iterator[str]:
    programs: dict[str, Path] = {}
    for folder in filter(os.path.isabs, os.get_exec_path()):
        is_system = _SYSTEM_FOLDER.fullmatch(folder)
        for path in Path(folder).glob("*"):
            wanted = path.name not in programs and (
                not is_system or _BUILD_TOOL.fullmatch(path.name)
            )
            if wanted and os.access(path, os.X_OK) and path.is_file():
                programs[path.name] = path
    # A package's script counts as its package, and holds the path of its environment.
    return (
        _identify_program(path)
        for path in programs.values()
        if not (path.parent == Path(caller.scripts) and is_python_script(path))
    )


def _identify_program(path: Path) -> str:
    """Not by its place or its time, which differ where each job installs it anew."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = hashlib.sha256(file.read(_PROGRAM_START)).hexdigest()
        return f"{path.name} {path.stat().st_size} {start}"
    return path.name


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
