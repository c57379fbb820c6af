import csv
import io
import json
import os
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from trainpace import Report, Result, TrainpaceError
from trainpace.model.comparison import LimitCheck, Side, Split
from trainpace.model.machine import Machine
from trainpace.report.documents import load_report
from trainpace.report.formats import render
from trainpace.report.html import Section, html
from trainpace.report.markdown import markdown
from trainpace.report.page import Column, Group, Page, Row, Table
from trainpace.report.terminal import terminal_lines


def timed(case, verdict, head, low, high, **more):
    change = round(head / 0.1 - 1, 6)
    settings = {"tolerance": 0.02, "rounds": 6, "schedule": "launches", "speed": True, **more}
    return Result(
        case, "step_time", verdict, "s", "lower", 0.1, head, change, low, high, **settings
    )


REPORT = Report(
    (
        Result(
            "bert",
            "step_time",
            "failed",
            "s",
            "lower",
            0.5,
            cause="oom: CUDA out of memory; the base ran",
            tail=("step 3", "CUDA out of memory"),
        ),
        timed(
            "resnet[batch=16]",
            "regression",
            0.112,
            0.08,
            0.16,
            split=Split(0.01, 0.002),
            cause="a step: +10.00 ms waiting for data, +2.000 ms computing",
        ),
        Result(
            "resnet[batch=16]",
            "host_memory",
            "unchanged",
            "MiB",
            "lower",
            2048,
            2050,
            0.001,
            -0.002,
            0.004,
            gate=False,
            role="info",
        ),
        timed("resnet[batch=1]", "inconclusive", 0.101, -0.04, 0.06, warnings=("no steady state",)),
        timed(
            "vgg",
            "improvement",
            0.09,
            -0.12,
            -0.08,
            limits=(LimitCheck("limit", 0.129, "s", "met"),),
        ),
    ),
    (Side("main", "a" * 40, software={"torch": "2.13.0"}), Side("working tree", "b" * 40, True)),
    Machine("Xeon", 8, gpu="V100", gpus=1, driver="580.1"),
    "trainpace compare",
    notes=("a note",),
    seconds=95.0,
)
HOSTILE = (
    "=cmd() | a\n/close <script>x</script> @team [red]\x1b[2J `b` *c* ![d](http://e.example) #1\x00"
)


def text(report, name):
    return "".join(render(report).text(name))


@pytest.mark.parametrize(
    ("name", "ending"),
    [("terminal", "txt"), ("markdown", "md"), ("json", "json"), ("csv", "csv"), ("junit", "xml")],
)
def test_snapshot(name, ending):
    """UPDATE_SNAPSHOTS=1 rewrites the expected files."""
    expected = Path(__file__).with_name("expected") / f"report.{ending}"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        expected.write_text(text(REPORT, name))
    assert text(REPORT, name) == expected.read_text()


def test_a_saved_report_loses_nothing(tmp_path):
    (tmp_path / "r.json").write_text(text(REPORT, "json"))
    assert load_report(tmp_path / "r.json") == REPORT


def test_a_report_that_the_first_release_saved_keeps_every_key_and_value():
    file = Path(__file__).with_name("expected") / "saved_by_0.1.0.json"
    old, new = json.loads(file.read_text()), json.loads(text(load_report(file), "json"))
    for key in ("results", "sides"):
        for old_item, new_item in zip(old.pop(key), new.pop(key), strict=True):
            assert old_item.items() <= new_item.items()
    assert old.pop("machine").items() <= new["machine"].items()
    assert old.items() <= new.items()


def test_notes_on_the_method_wait_for_verbose_and_data_formats_keep_them(tmp_path):
    result = replace(REPORT.results[3], method_notes=("on a quiet heap",), clock="lines")
    report = replace(REPORT, results=(result,), method_notes=("steadied",))
    for name in ("terminal", "markdown", "html"):
        brief, full = text(report, name), "".join(render(report, verbose=True).text(name))
        for kept in ("a note", "no steady state", "timed by its lines"):
            assert (kept in brief, kept in full) == (True, True)
        for hidden in ("steadied", "on a quiet heap"):
            assert (hidden in brief, hidden in full) == (False, True)
        assert "--verbose adds 2 notes" in brief
    saved = json.loads(text(report, "json"))
    assert saved["notes"] == ["a note", "steadied"]
    assert saved["results"][0]["warnings"] == ["no steady state", "on a quiet heap"]
    assert saved["results"][0]["clock"] == "lines"
    assert all("on a quiet heap" in text(report, name) for name in ("csv", "junit"))
    (tmp_path / "r.json").write_text(text(report, "json"))
    assert load_report(tmp_path / "r.json") == report


def test_each_table_of_a_page_has_its_own_columns():
    first = Table([Column("metric")], [Group("a", [Row(["loss"])])])
    second = Table([Column("function"), Column("cost")], [Group("a", [Row(["f", "1 ms"])])])
    page = Page("two tables", [first, second])
    lines = [line.plain.split() for line in terminal_lines(page) if line]
    assert lines[1:] == [["metric"], ["a"], ["loss"], ["function", "cost"], ["a"], ["f", "1", "ms"]]
    rendered = MarkdownIt("commonmark").enable("table").render("".join(markdown(page)))
    for written in (rendered, "".join(html([Section(page)]))):
        assert written.count("<table") == 2
        assert written.index("loss<") < written.index(">function<") < written.index("1 ms")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('{"schema": 1, "runs": []}', "not a report"),
        ('{"schema": 2, "results": []}', "schema 2"),
        (
            '{"schema": 1, "results": [{"case": "a", "metric": "b", "verdict": "fine"}]}',
            "results.0.verdict",
        ),
    ],
    ids=range(5),
)
def test_what_is_not_a_report(tmp_path, content, message):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(TrainpaceError, match=message):
        load_report(tmp_path / "r.json")


def test_a_rival_gets_both_times_and_the_relative_speed():
    report = replace(REPORT, by="framework", results=REPORT.results[-1:])
    for name in ("terminal", "markdown"):
        for part in ("100.0 ms", "90.00 ms", "relative speed 1.11× [1.09×, 1.14×]"):
            assert part in text(report, name).replace("\\", "")


def test_users_text_stays_text():
    found = replace(
        REPORT.results[0], case=HOSTILE, metric=HOSTILE, cause=HOSTILE, tail=("```", HOSTILE)
    )
    report = Report((found,), (Side(HOSTILE),), command=HOSTILE, notes=(HOSTILE,))
    assert json.loads(text(report, "json"))["results"][0]["case"] == HOSTILE
    assert next(csv.DictReader(io.StringIO(text(report, "csv"))))["case"] == "'" + HOSTILE
    assert "<script>" in ElementTree.fromstring(text(report, "junit")).find(".//testcase").get(
        "name"
    )
    assert "\x1b" not in text(report, "terminal")
    written = text(report, "markdown")
    shown = MarkdownIt("commonmark").enable("table").render(written)
    prose = shown.partition("<pre>")[0] + shown.partition("</pre>")[2]
    assert not any(
        active in prose for active in ("<script", "<img", "<em>", "<code>", "@team", "#1")
    )
    assert shown.count("<td") == shown.count("<th") - 1  # one whole row; <thead> also matches
    assert not any(line.startswith("/") for line in written.splitlines())
