"""Installed distributions, and what they say of where they came from. A node runs this too."""

import json
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from trainpace.model.packages import normalised_name

BUILD_FILE = "trainpace-build"  # in a .dist-info folder, where the version says too little


def distributions_in(folders: Iterable[str]) -> Iterator[tuple[str, Distribution]]:
    """With their normalised names. One whose metadata lacks a name or a version is passed over."""
    for package in distributions(path=list(folders)):
        if (metadata := package.metadata) and "Name" in metadata and "Version" in metadata:
            yield normalised_name(metadata["Name"]), package


def origin_of(package: Distribution) -> dict[str, Any]:
    """Empty for a package from an index; see "Direct URL Data Structure" in the PyPA's specs."""
    return dict(json.loads(package.read_text("direct_url.json") or "{}"))


def editable_source(package: Distribution) -> Path | None:
    origin = origin_of(package)
    if not origin.get("dir_info", {}).get("editable"):
        return None
    return Path(unquote(urlparse(origin.get("url", "")).path)).resolve()


def release_of(package: Distribution) -> str:
    """Its version, with the commit or the build that it is of, if that is known."""
    commit = origin_of(package).get("vcs_info", {}).get("commit_id")
    build = f"commit {commit[:10]}" if commit else package.read_text(BUILD_FILE)
    return f"{package.version} ({build})" if build else package.version
