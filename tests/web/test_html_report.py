import sys

import numpy as np
import pytest
from support.dashboards import HOSTILE, entry, store_of
from support.project import prints_time

from trainpace.cli.invocation import command_line
from trainpace.model.causes import Flame, FlameNode
from trainpace.model.comparison import HistoryContext, Report, Result, Side
from trainpace.model.outcomes import Measurement
from trainpace.model.run import Run, Series
from trainpace.model.units import format_change, format_value
from trainpace.report import html as assets
from trainpace.report.charts import thinned
from trainpace.report.formats import render
from trainpace.report.html import MAX_FIGURES, demo_section

SLOWER = Result("a", "step_time", "regression", "s", "lower", 1, 1.1, 0.1, 0.08, 0.12, speed=True)


def html(rendering):
    return "".join(rendering.text("html"))


def run_of(values, name="a", unit="s", **settings):
    values = np.array(values, float)
    series = Series(unit, "lower", np.arange(len(values)), values, warmup=1, value=1.0)
    return Run(name, "ok", {"step_time": series, name: series}, **settings)


def opened(tab, file, text=None):
    """Its home is the file itself, so asking for any other is trouble."""
    if text:
        file.write_text(text, encoding="utf-8")
    return tab(file.as_uri()).open()


def test_a_saved_report_becomes_html_by_the_ending_of_its_name(tab, project):
    project.write({"a.py": prints_time("0.1"), "b.py": prints_time("0.2")})
    sides = ("--command", "python a.py", "--command", "python b.py", "--schedule", "launches")
    assert project.cli("compare", *sides, "-o", "saved.json").returncode == 1
    done = project.cli("report", "saved.json", "-o", "report.html")
    assert done.stdout.startswith("✗ regression")
    page = opened(tab, project / "report.html")
    assert page.inner_text("h1").startswith("✗ regression")
    assert page.locator(".outcome").first.inner_text() == "+100.0% ✗ regression"
    assert (project / "report.html").stat().st_size < 50_000  # no chart needs the library


def test_hostile_names_and_odd_numbers_are_drawn_as_they_are(tab, tmp_path):
    runs = [run_of([9, 1, np.nan, np.inf, 1], HOSTILE + "\udcff", HOSTILE, tail=(HOSTILE,))]
    runs += [run_of(values) for values in ([np.nan] * 3, [0, 0], [-1e300, 1e300, 1e-300])]
    page = opened(tab, tmp_path / "r.html", html(render(Measurement(tuple(runs)))))
    for number in range(8):
        page.locator("figure.chart").nth(number).scroll_into_view_if_needed()
        page.locator("figure.chart[data-drawn]").nth(number).wait_for()
    assert HOSTILE.replace("\u202e", "\ufffd") in page.locator("h2").first.text_content()
    assert page.locator("img, [onerror], [onload]").count() == 0

    values = [0, 0.00123456, 0.5, 1, 12.3456, 999.9, 27066, -3.2, 2.5e7, 3e-8, None]
    for unit in ("s", "MiB", "samples/s", ""):
        pairs = [[value, unit] for value in values if unit == "s" or value != 3e-8]
        written = page.evaluate("all => all.map(one => trainpace.formatValue(...one))", pairs)
        assert written == [format_value(*pair) for pair in pairs]
    written = page.evaluate("all => all.map(trainpace.formatChange)", values)
    assert written == list(map(format_change, values))


def test_without_the_extra_a_report_has_sketches_and_says_how_to_get_more(
    tab, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert assets.bokeh_script() is None
    last = run_of([3, 1, 1.1]), run_of([3, 1.2, 1.3])
    text = "".join(assets.html([demo_section("Slow it", "+ <slow>", Report((SLOWER,)), last)]))
    page = opened(tab, tmp_path / "r.html", text)
    assert page.locator(".sketch path.curve").count() == 2
    assert page.locator(".sketch rect.warmup").is_visible()
    assert "+ <slow>" in page.inner_text("main")
    assert "pip install '.[web]'" in page.inner_text(".notes")


@pytest.mark.parametrize(
    ("command", "said"),
    [("history", "Bokeh"), ("check", "baseline as of"), ("scale", "speed-up over 1n1g")],
)
def test_the_commands_of_the_history_write_html(project, command, said):
    store_of(project).add(entry(f"a_1n{n}g", night, 1.0) for night in range(5) for n in (1, 2))
    done = project.cli(command, "--format", "html")
    assert (done.returncode, done.stdout[:15]) == (0, "<!doctype html>"), done.stderr
    assert said in done.stdout


def test_a_saved_check_is_shown_as_a_check():
    result = Result("a", "loss", "new", history=HistoryContext(base_time="2026-03-01"))
    assert "baseline as of" in html(render(Report((result,), kind="check")))


def test_rivals_are_bars_beside_their_base():
    rival = Result(
        "b", "step_time", "improvement", "s", "lower", 2, 1, -0.5, speed=True, against="a"
    )
    crashed = Result("c", "step_time", "failed", against="a")
    text = html(render(Report((rival, crashed), (Side("a"), Side("b")), by="framework")))
    assert ("<b>2.00×</b>" in text, text.count('class="length"')) == (True, 2)


def test_a_report_is_bounded_and_loses_no_stall():
    values = np.ones(1_000_000)
    values[[1234, 999_998]] = 7, 0.5
    x, y = thinned(np.arange(len(values), dtype=float), values, 2000)
    assert len(x) <= 2002
    assert (x[y == 7].tolist(), x[y == 0.5].tolist()) == ([1234], [999_998])
    text = html(render(Measurement((run_of([2, 1]),) * MAX_FIGURES)))
    assert text.count('<figure class="card chart">') == MAX_FIGURES
    assert f"{MAX_FIGURES} are left out" in text


def test_the_command_in_a_report_has_no_secret(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "it's-a-secret")
    words = ["--store", "postgresql://ci:hunter2@db/pace", "--command", "t.py --key it's-a-secret"]
    monkeypatch.setattr(sys, "argv", ["trainpace", "compare", *words])
    expected = "trainpace compare --store 'postgresql://ci:***@db/pace' --command 't.py --key ***'"
    assert command_line() == expected


def test_a_flame_graph_is_searched_and_zoomed_and_its_names_stay_text(tab, tmp_path):
    nodes = [(0, "main", 0.01, 0.02), (1, HOSTILE, 0.002, 0.012), (2, "mask", 0.001, 0.011)]
    nodes.append((1, "backward", 0.008, 0.008))
    flame = Flame("a", "", tuple(FlameNode(depth, name, "a.py:1", *s) for depth, name, *s in nodes))
    page = opened(tab, tmp_path / "r.html", html(render(Report((SLOWER,), flames=(flame,)))))
    boxes, mask = page.locator(".frames button"), page.get_by_role("button", name="mask")
    assert (boxes.count(), page.locator("img, [onerror]").count()) == (5, 0)
    whole = boxes.first.bounding_box()["width"]
    assert mask.bounding_box()["width"] == pytest.approx(0.55 * whole, abs=2)
    page.fill(".flame input", "MASK")
    assert page.locator(".frames button:not(.dimmed)").all_inner_texts() == ["mask"]
    assert "1.000 ms → 11.00 ms" in page.inner_text(".flame output")
    mask.click()
    assert (boxes.count(), mask.bounding_box()["width"]) == (4, pytest.approx(whole, abs=2))
