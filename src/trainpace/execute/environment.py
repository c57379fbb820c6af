"""What each process of a job is given: its command, its {names}, its variables and its ports."""

import contextlib
import json
import os
import random
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trainpace.execute.hook_server import HOOK_VARIABLES
from trainpace.execute.imports import IMPORT_LOG
from trainpace.execute.job import Job
from trainpace.model.case import Case, Command, fill, fill_command
from trainpace.model.machine import RunEnvironment
from trainpace.model.secrets import FORGE_TOKEN, is_secret_name

LOOPBACK = "127.0.0.1"
# A job binds its port seconds after it was chosen. Any outgoing connection could take one from the
# kernel's own range meanwhile, which starts at 32768. These also miss Ray's, and torchrun's 29500.
_PORTS = range(20000, 29000)

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_PROFILE = "TRAINPACE_HOOK_PROFILE"
_LAYER = "TRAINPACE_LAYER"
# A git hook that calls trainpace has these pointing at the user's checkout.
_DROPPED = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "TRAINPACE_TREES"),
    *(*HOOK_VARIABLES, _PROFILE, IMPORT_LOG, _LAYER),
)
_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TORCH_EXTENSIONS_DIR": "extensions",
}
_OPTIONAL_CACHES = ("JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR")  # in use only where set

# Credentials that the job may have. The caller sets it, since a pull request can edit the suite.
PASS_ENV = "TRAINPACE_PASS_ENV"
_FORGE_NAME = re.compile(r"(?:^|_)(?:GITHUB|GH|GITLAB|GL|GLAB)_|^(?:CI|ACTIONS|INPUT|TRAINPACE)_")
_WITHHELD = (
    *("ACTIONS_ID_TOKEN_REQUEST_URL", "CI_JOB_JWT_V1", "CI_JOB_JWT_V2", "CI_REPOSITORY_URL"),
    *("PGPASSWORD", "PGPASSFILE", "PGSERVICEFILE"),
    # What a CI step writes to these files sets the variables, programs and outputs of later steps.
    *("GITHUB_ENV", "GITHUB_PATH", "GITHUB_OUTPUT", "GITHUB_STATE", "GITHUB_STEP_SUMMARY"),
    "GITLAB_ENV",
)
_STORE_WITH_PASSWORD = re.compile(r"postgres[\w+]*://(?:[^:/]*:.*@|.*[?&]\w*password=)")
_BASIC_AUTHORIZATION = re.compile(r"(?i)\bauthorization: *basic ")
_SHORTEST_SECRET = 12  # a shorter one could be part of an innocent value


@dataclass(frozen=True)
class NodeInfo:
    """What the ranks on one node are told of it, and of the first node."""

    number: int
    output: str  # an empty folder
    port: int
    master_port: int
    threads_are_set: bool = False  # the node's own environment has OMP_NUM_THREADS
    master_address: str = LOOPBACK


def ranks_on_node(case: Case, node: int) -> range:
    """Those that trainpace starts. A command with a launcher of its own stands for the rest."""
    first = node * case.devices
    return range(first, first + (1 if case.own_launcher else case.devices))


def rank_commands(
    job: Job, node: NodeInfo, extra: Mapping[str, str]
) -> dict[int, tuple[Command, dict[str, str]]]:
    """Each rank's command and variables. The suite's `env` overrules `extra` and the ranks' own."""
    case, commands = job.case, {}
    seed = case.params.get("seed", str(job.seed))  # a matrix may fix the seed
    launch_names = {"seed": seed, "output": node.output, "port": str(node.port)}
    for rank in ranks_on_node(case, node.number):
        rank_names = _rank_names(case, node, rank) if case.is_distributed else {}
        names = {**rank_names, **case.params, **launch_names}
        command, env = fill_command(case.command, names)
        env |= extra
        env |= _rank_variables(case, node, rank_names) if rank_names else {}
        env |= {name: fill(text, names) for name, text in case.env.items()}
        env |= {f"TRAINPACE_{name.upper()}": value for name, value in launch_names.items()}
        commands[rank] = command, env | {"TRAINPACE_PROBE": "1"} | _profile_variables(job)
    return commands


def _profile_variables(job: Job) -> dict[str, str]:
    if not (job.profile and job.scale):
        return {}
    updates = job.scale.updates_for
    windows = [[name, updates(after), updates(last)] for name, after, last in job.profile]
    return {_PROFILE: json.dumps(windows)}


def _rank_names(case: Case, node: NodeInfo, rank: int) -> dict[str, str]:
    names = {
        **case.sizes,
        "node_rank": str(node.number),
        "master_addr": node.master_address,
        "master_port": str(node.master_port),
    }
    if not case.own_launcher:
        names |= {"rank": str(rank), "local_rank": str(rank % case.devices)}
    return names


def _rank_variables(case: Case, node: NodeInfo, names: dict[str, str]) -> dict[str, str]:
    env = {name.upper(): names[name] for name in ("node_rank", "master_addr", "master_port")}
    env["NNODES"] = names["nodes"]
    if case.own_launcher:
        if case.counts_devices:
            env["NPROC_PER_NODE"] = names["devices"]
        # torchrun takes PET_NAME as the default of its option --name.
        return env | {f"PET_{name}": value for name, value in env.items()}
    env |= {name.upper(): names[name] for name in ("rank", "local_rank", "world_size")}
    env |= {"LOCAL_WORLD_SIZE": names["devices"], "GROUP_RANK": names["node_rank"]}
    if case.counts_devices and not node.threads_are_set:
        # Left alone, each rank takes every core. One device gets the same, to be comparable.
        env["OMP_NUM_THREADS"] = "1"
    return env


def free_ports(count: int) -> list[int]:
    """Ports that nothing listens on."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, 100 + count):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((LOOPBACK, port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError(f"no free port was found from {_PORTS.start} to {_PORTS.stop}")


def compile_caches(folder: Path | None) -> dict[str, str]:
    """A cache is keyed by the model, not by the compiler's code, so each side gets its own."""
    if folder is None:
        return {}
    optional = {name: name.lower() for name in _OPTIONAL_CACHES if name in os.environ}
    return {name: str(folder / inner) for name, inner in (_CACHES | optional).items()}


def site_environment(
    site: RunEnvironment, extra: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The whole environment of a command that runs there."""
    inherited = without_credentials(os.environ)
    env = {name: value for name, value in inherited.items() if name not in _DROPPED}
    # Output is a terminal to get it line by line, and nobody is there to page. On a dumb terminal
    # Rich, which draws Lightning's bar, would print nothing until the end.
    env |= {"PYTHONUNBUFFERED": "1", "TERM": "xterm", "PAGER": "cat", "GIT_PAGER": "cat"}
    env |= extra or {}
    env["PWD"] = str(site.folder)
    # Last on PATH is trainpace's own Python, for machines that have only `python3`.
    path = [env.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    if site.venv:
        path.insert(0, str(site.venv / "bin"))
        env["VIRTUAL_ENV"] = str(site.venv)
        env.pop("PYTHONHOME", None)
    if site.layer:
        path.insert(0, str(site.layer / "bin"))
        env[_LAYER] = "\n".join([str(site.layer), *site.below_layer])
    env["PATH"] = os.pathsep.join(path)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOTSTRAP), env.get("PYTHONPATH")]))
    env["TRAINPACE_BOOTSTRAP"] = str(_BOOTSTRAP / "sitecustomize.py")
    if site.root:
        env["TRAINPACE_TREES"] = json.dumps(
            {
                "root": str(site.root),
                "foreign": [str(folder) for folder in site.foreign],
                "packages": {name: str(folder) for name, folder in site.packages.items()},
            }
        )
    return env


def without_credentials(env: Mapping[str, str]) -> dict[str, str]:
    """Without what would let the code under test act on the forge, the store or later CI steps."""
    passed = set(env.get(PASS_ENV, "").replace(",", " ").split())
    named = {name for name in env if _names_credential(name)}
    secrets = [env[name].strip() for name in named if is_secret_name(name)]
    secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
    kept = {}
    for name, value in env.items():
        if name in passed or not (name in named or _holds_credential(value, secrets)):
            kept[name] = value
        elif name.startswith("GIT_CONFIG_"):  # git refuses to run with one of its series missing
            kept[name] = "trainpace.withheld" if name.startswith("GIT_CONFIG_KEY_") else ""
    return kept


def _names_credential(name: str) -> bool:
    return name in _WITHHELD or (bool(_FORGE_NAME.search(name.upper())) and is_secret_name(name))


def _holds_credential(value: str, secrets: list[str]) -> bool:
    """Under another name, or inside a URL or a header."""
    return bool(
        any(secret in value for secret in secrets)
        or FORGE_TOKEN.search(value)
        or _STORE_WITH_PASSWORD.match(value)
        or _BASIC_AUTHORIZATION.search(value)
    )
