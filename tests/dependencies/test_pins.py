"""Reading the pins of two revisions. Nothing is installed."""

import pytest

from trainpace.dependencies.pins import Pins, may_differ
from trainpace.repo.git import Repo
from trainpace.repo.worktree import snapshot_commit

LINUX = {"python_version": "3.11", "python_full_version": "3.11.7", "sys_platform": "linux"}
PROJECT = "pyproject.toml"


@pytest.fixture
def differ(project):
    def differ(before, after, installed=None):
        sides = []
        for files in (before, after):
            for name, data in files.items():
                (project / name).parent.mkdir(exist_ok=True)
                (project / name).write_bytes(data.encode() if isinstance(data, str) else data)
            commit = project.commit({})
            sides.append(snapshot_commit(Repo(project.folder), commit))
        old, new = (Pins(s, project.folder, "".__eq__, LINUX, installed or {}) for s in sides)
        difference = new.against(old)
        assert may_differ(*sides) or not difference.changes
        assert not difference.unread
        return difference.changes

    return differ


def listed(changes):
    return list(map(str, changes))


@pytest.mark.parametrize(
    "saved",
    [
        "my-lib==2.0\nsix==1\n",
        "\r\n\r\nMy_Lib == 2.0\t# why\r\nsix==1",
        "# generated \\\nmy.lib==2.0 \\\n    --hash=sha256:ab \\\n    --hash=sha256:cd\nsix==1",
        "six==1\nmy-lib==2.0 ; sys_platform == 'linux'\nmy-lib==3 ; sys_platform == 'win32'",
        "--require-hashes\n-e .\n./inner[extra]\nmy-lib>=1\nmy-lib==2.0\nsix==1",
        "my-lib==2.0 \\\r --hash=sha256:ab\rsix==1",
        "my-lib==2.0 # é\nsix==1".encode("utf-16"),
        "my-lib==2.0\nsix==1".encode("utf-8-sig"),
        "my-lib==2.0 # é\nsix==1".encode("cp1252"),
    ],
)
def test_a_requirements_file_however_it_was_saved(differ, saved):
    changes = differ({"requirements.txt": "my-lib==1.0\nsix==1\n"}, {"requirements.txt": saved})
    assert listed(changes) == ["my-lib 1.0 → 2.0"]


def test_included_files_and_the_index_that_a_file_names(differ):
    top = "-r deps/main.in\n-r requirements.txt\n--extra-index-url=https://a.example/simple\n"
    before = {"requirements.txt": top, "deps/main.in": "a==1"}
    (change,) = differ(before, {"deps/main.in": "a==2"})
    assert str(change) == "a 1 → 2"
    assert change.head.requirement.index == ("--extra-index-url=https://a.example/simple",)


def test_a_link_to_a_requirements_file_is_followed(differ, project):
    (project / "requirements.txt").symlink_to("real.txt")
    assert listed(differ({"real.txt": "a==1"}, {"real.txt": "a==2"})) == ["a 1 → 2"]


def test_urls_and_wheels_of_the_repository(differ, project):
    text = "-e git+https://h.example/a@{0}#egg=a\nb @ https://h.example/b-{0}.zip\nc-1-py3-none-any.whl"
    before, after = (
        {"requirements.txt": text.format(n), "c-1-py3-none-any.whl": str(n)} for n in (1, 2)
    )
    assert [change.head.requirement.argument for change in differ(before, after)] == [
        "a @ git+https://h.example/a@2#egg=a",
        "b @ https://h.example/b-2.zip",
        str(project / "c-1-py3-none-any.whl"),
    ]


def test_a_project_file_with_its_extras_groups_and_sources(differ):
    text = """
        [project]
        name = "mine"
        dependencies = ["a=={0}", "d"]
        optional-dependencies = {{train = ["b>={0}", "mine[other]"]}}
        [dependency-groups]
        dev = ["c=={0}", {{include-group = "other"}}]
        [tool.uv.sources]
        d = {{git = "https://h.example/d", tag = "v{0}"}}
    """
    changes = differ({PROJECT: text.format(1)}, {PROJECT: text.format(2)})
    assert [change.name for change in changes if change.head.requirement.is_optional] == ["b", "c"]
    assert listed(changes) == [
        "a 1 → 2",
        "b >=1 → >=2",
        "c 1 → 2",
        "d git+https://h.example/d@v1 → git+https://h.example/d@v2",
    ]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('"^1.2.3"', "<2,>=1.2.3"),
        ('"^0.2.3"', "<0.3,>=0.2.3"),
        ('"^0.0"', "<0.1,>=0.0"),
        ('"~1.2.3"', "<1.3,>=1.2.3"),
        ('"~1"', "<2,>=1"),
        ('"~=1.2"', "~=1.2"),
        ('">= 1.2, < 1.5"', "<1.5,>=1.2"),
        ('"1.2.*"', "==1.2.*"),
        ('{version = "1.2", optional = true}', "1.2"),
        ('"*"', "any"),
    ],
)
def test_poetrys_ranges(differ, written, meant):
    text = '[tool.poetry.dependencies]\npython = "^3.{}"\na = {}'
    changes = differ({PROJECT: text.format(9, '"0.1"')}, {PROJECT: text.format(10, written)})
    assert listed(changes) == [f"a 0.1 → {meant}"]


def test_a_range_that_moves_under_an_unchanged_lock_changes_nothing(differ):
    lock = {"uv.lock": '[[package]]\nname = "a"\nversion = "3"'}
    text = '[project]\nname = "mine"\ndependencies = ["a>={}"]'
    assert differ({PROJECT: text.format(1), **lock}, {PROJECT: text.format(2)}) == []


UV_LOCK = """
    [[package]]
    name = "mine"
    version = "0.{0}"
    source = {{ editable = "." }}
    dependencies = [
        {{ name = "numpy", version = "1.{0}", marker = "python_full_version < '3.10'" }},
        {{ name = "numpy", version = "2.{0}", marker = "python_full_version >= '3.10'" }},
        {{ name = "windows-only", marker = "sys_platform == 'win32'" }},
        {{ name = "torch" }},
    ]
    dev-dependencies = {{ dev = [{{ name = "tool" }}] }}
    [[package]]
    name = "numpy"
    version = "1.{0}"
    source = {{ registry = "https://mirror.example/simple" }}
    resolution-markers = ["python_full_version < '3.10'"]
    [[package]]
    name = "numpy"
    version = "2.{0}"
    source = {{ registry = "https://mirror.example/simple" }}
    resolution-markers = ["python_full_version >= '3.10'"]
    [[package]]
    name = "torch"
    version = "2.{0}+cpu"
    source = {{ registry = "https://own.example/cpu" }}
    [[package]]
    name = "torch"
    version = "2.{0}+cu128"
    source = {{ registry = "https://own.example/cu128" }}
    [[package]]
    name = "tool"
    version = "1"
    source = {{ git = "https://h.example/tool?subdirectory=py&branch=main#abc{0}" }}
    [[package]]
    name = "windows-only"
    version = "{0}"
    dependencies = [{{ name = "its-helper" }}]
    [[package]]
    name = "its-helper"
    version = "{0}"
"""


def test_uvs_lock_for_this_platform(differ):
    index = {PROJECT: '[[tool.uv.index]]\nname = "cpu"\nurl = "https://own.example/cpu/"'}
    before, after = ({"uv.lock": UV_LOCK.format(n), **index} for n in (1, 2))
    pins = [change.head.requirement for change in differ(before, after, {"torch": "2.1+cpu"})]
    assert [(pin.argument, pin.index) for pin in pins] == [
        ("numpy==2.2", ()),
        ("tool @ git+https://h.example/tool@abc2#subdirectory=py", ()),
        ("torch==2.2+cpu", ("--index-url=https://own.example/cpu",)),
    ]
    assert [pin.name for pin in pins if pin.is_optional] == ["tool"]
    undecided = differ(before, after)[-1].head
    assert (undecided.label, undecided.requirement) == ("2.2+cpu or 2.2+cu128", None)


def test_poetrys_lock_for_this_platform(differ):
    text = """
        [[package]]
        name = "A"
        version = "{0}"
        markers = "extra == \\"train\\""
        dependencies = {{ b = "*" }}
        source = {{ type = "legacy", url = "https://own.example/simple", reference = "own" }}
        [[package]]
        name = "b"
        version = "{0}"
        markers = {{ main = "sys_platform == \\"win32\\"" }}
        [[package]]
        name = "c"
        version = "1"
        source = {{ type = "git", url = "git@h.example:c.git", resolved_reference = "abc{0}" }}
    """
    changes = differ({"poetry.lock": text.format(1)}, {"poetry.lock": text.format(2)})
    assert [(c.head.requirement.argument, c.head.requirement.index) for c in changes] == [
        ("a==2", ("--index-url=https://own.example/simple",)),
        ("c @ git+ssh://git@h.example/c.git@abc2", ()),
    ]
