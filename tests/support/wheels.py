"""A package index in a folder, of small wheels, and environments to install them over."""

import base64
import hashlib
import html
import os
import sys
import venv
import zipfile
from pathlib import Path

import pip

from trainpace.repo.files import folder_state

ONE_ROUND = 0.001  # a budget
# The script only claims its step time, so that no test depends on the machine's speed.
TRAIN = """
    import {imports}
    for step in range(1, 11):
        print("step", step, "loss", 1 / step, "step_time", {seconds})
"""


def training(*modules):
    return TRAIN.format(
        imports=", ".join(modules), seconds=" + ".join(f"{name}.SECONDS" for name in modules)
    )


def build_wheel(folder, name, version, seconds=0.1, fields=(), files=None):
    """`fields` are further lines of its metadata."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields, ""]
    files = {
        f"{module}/__init__.py": f"SECONDS = {seconds}\n",
        f"{info}/METADATA": "\n".join(metadata),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **{path.format(info=info): text for path, text in (files or {}).items()},
    }
    record = [f"{path},sha256={_hash(text)},{len(text)}\n" for path, text in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"])
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


def _hash(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def source_folder(folder, name, version, seconds):
    """A project that builds with nothing from an index: its backend hands over a wheel."""
    wheel = build_wheel(folder / "ready", name, version, seconds)
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "backend.py").write_text(
        "import shutil\n"
        "def build_wheel(folder, config_settings=None, metadata_directory=None):\n"
        f"    shutil.copy('ready/{wheel.name}', folder)\n"
        f"    return '{wheel.name}'\n"
    )
    return folder


class Index:
    """By the "Simple repository API" of the PyPA's specifications."""

    def __init__(self, folder):
        self.folder, self.wheels = folder, {}

    def add(self, name, version, seconds=0.1, fields=(), files=None, yanked=False):
        wheel = build_wheel(self.folder / name, name, version, seconds, fields, files)
        self.wheels[name, version] = wheel
        marks = ' data-yanked="it is wrong"' * yanked
        with (wheel.parent / "index.html").open("a") as page:
            page.write(f'<a href="{html.escape(wheel.name)}"{marks}>{wheel.name}</a>\n')
        return wheel

    def use(self, monkeypatch):
        """In place of every other source of packages."""
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", self.folder.as_uri())
        monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
        monkeypatch.setenv("UV_NO_CONFIG", "1")
        monkeypatch.setenv("UV_INDEX_URL", self.folder.as_uri())
        monkeypatch.setenv("UV_NO_CACHE", "1")


class Environment:
    """A user's. Without pip, uv is its installer."""

    def __init__(self, folder, wheels=(), with_pip=False):
        self.folder, self.python = folder, folder / "bin/python"
        venv.create(folder, symlinks=True)
        self.site = next(folder.glob("lib/*/site-packages"))
        if with_pip:
            (self.site / "pip").symlink_to(Path(pip.__file__).parent)
        for wheel in wheels:
            self.install(wheel)

    def install(self, wheel):
        for old in self.site.glob(f"{wheel.name.partition('-')[0]}-*.dist-info"):
            old.rename(old.with_suffix(".removed"))
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self.site)

    def activate(self, monkeypatch):
        path = [self.folder / "bin", Path(sys.executable).parent]
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, path)), prepend=os.pathsep)
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        return self

    def state(self):
        return folder_state(self.folder)
