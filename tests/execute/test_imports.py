"""What a run records of the packages that its job imported."""

import json
import shutil
import zipfile

import pytest
from support.project import prints_time
from support.wheels import Environment, build_wheel

from trainpace.execute.job import Job
from trainpace.execute.local import LocalExecutor
from trainpace.model.case import Case
from trainpace.model.machine import RunEnvironment

ENDLESS = "import itertools, time\nfor n in itertools.count(1): print('step', n), time.sleep(0.01)"


@pytest.fixture
def environment(tmp_path):
    files = {
        "space-one": {"space/one/__init__.py": ""},
        "space-two": {"space/two.py": ""},
        "Single.File": {"single.py": ""},
    }
    names = ["used", "asked-after", "in-child", *files]
    wheels = [build_wheel(tmp_path, name, "1.0", files=files.get(name)) for name in names]
    return Environment(tmp_path / "env", wheels)


def imported(project, environment, script, command="python train.py", **case):
    project.write({"train.py": script})
    job = Job(Case("a", command, **case), RunEnvironment(project.folder, environment.folder), 1)
    run = LocalExecutor(project / "logs").launch(job)
    assert run.status == "ok"
    return run.packages


def test_it_has_what_was_loaded_by_any_process_of_a_job_that_is_killed(project, environment):
    source = project / "checkout"
    project.write({"checkout/edited/__init__.py": ""})
    info = environment.site / "edited-3.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: edited\nVersion: 3\n")
    origin = {"url": source.as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))
    (environment.site / "edited.pth").write_text(str(source))
    script = (
        "import importlib.util, subprocess, sys, used, space.two, single, edited\n"
        "assert importlib.util.find_spec('asked_after')\n"
        "subprocess.run([sys.executable, '-c', 'import in_child'])\n"
    )
    assert imported(project, environment, script + ENDLESS, steps=3, hooks=False) == {
        "edited": "3",
        **dict.fromkeys(["in-child", "single-file", "space-two", "used"], "1.0"),
    }


@pytest.mark.parametrize("ending", [ENDLESS, prints_time(steps=3)], ids=["killed", "by itself"])
def test_a_library_that_no_python_imports_counts(project, environment, tmp_path, ending):
    import _bisect

    if not hasattr(_bisect, "__file__"):
        import numpy.fft._pocketfft_umath as _bisect
    wheel = build_wheel(tmp_path, "kernels", "9", files={"kernels/lib/libk.so.9": ""})
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(environment.site)
    library = shutil.copy(_bisect.__file__, environment.site / "kernels/lib/libk.so.9")
    script = f"import ctypes\nctypes.CDLL({str(library)!r})\n{ending}"
    assert imported(project, environment, script, steps=3) == {"kernels": "9"}


def test_no_python_is_told_from_no_package(project, environment):
    assert imported(project, environment, prints_time()) == {}
    assert imported(project, environment, prints_time(), "python -S train.py") is None
