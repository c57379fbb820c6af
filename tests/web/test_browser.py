"""The pages in Chromium. The `tab` fixture fails a test on any error or outside request."""

from urllib.parse import urlencode

import pytest
from support import dashboards as made
from support.browsing import PHONE, query
from support.dashboards import HOSTILE, commit, series_page, serving, site_of, store_of
from support.project import prints_time

from trainpace import run_suite
from trainpace.importers.importing import import_paths
from trainpace.model.units import format_change, format_value
from trainpace.web.site import write_site

X_RANGE = """() => {
  const range = Bokeh.documents.at(-1).roots()[0].x_range;
  return [Math.ceil(range.start), Math.floor(range.end)];
}"""
# The texts that are printed over another.
COLLISIONS = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const boxes = [];
  while (walker.nextNode()) {
    const [node, range] = [walker.currentNode, document.createRange()];
    const parent = node.parentElement;
    if (!node.data.trim() || !parent.checkVisibility()) continue;
    if (parent.closest("thead, .frames, pre")) continue; // their text is clipped
    range.selectNode(node);
    for (const box of range.getClientRects()) boxes.push([node.data, box]);
  }
  const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
  const collide = (a, b) => shared(a, b, "left", "right") > 1 && shared(a, b, "top", "bottom") > 5;
  return boxes.flatMap(([text, a], at) =>
    boxes.slice(0, at).filter(([, b]) => collide(a, b)).map(([other]) => [text, other]));
}"""
SHOWN = HOSTILE.replace("\u202e", "\ufffd")


def names(page):
    return page.locator("#cases > li:visible > .name").all_text_contents()


def test_the_overview_leads_with_what_is_wrong_and_keeps_its_filters_in_the_url(tab, served):
    page = (one := tab(served)).open()
    wrong = page.locator(".problems li").all_inner_texts()
    assert [text.split()[:3] for text in wrong] == [
        ["✗", "failed", made.CRASHED],
        ["✗", "regression", made.SLOWED],
    ]
    assert f"first bad {commit(31)[:10]}" in wrong[1]
    assert page.locator("#cases svg.spark").count() == 24
    page.fill("[name=q]", "RESNET")
    assert len(names(page)) == 4
    page.select_option("[name='axis.devices']", "8")
    assert query(page) == {"q": "RESNET", "axis.devices": "8"}
    page.reload()
    assert names(page) == ["resnet50[devices=8]"]
    assert names(one.open("?verdict=regression")) == [made.SLOWED]
    assert names(one.open("?verdict=missing")) == []
    page.click("[type=reset]")
    page.locator("#nothing").wait_for(state="hidden")
    assert (len(names(page)), query(page)) == (8, {})


def test_filters_apply_to_what_is_wrong_and_an_unknown_value_matches_nothing(tab, served):
    def wrong():
        return page.locator(".problems li:visible > div > a").all_text_contents()

    page = (one := tab(served)).open("?axis.framework=torch")
    assert wrong() == names(page) == [made.SLOWED]
    page.select_option("[name='axis.framework']", "")
    page.select_option("[name=metric]", "loss")
    assert wrong() == [made.CRASHED]  # a crash is of every metric
    page.fill("[name=q]", "gpt")
    assert (wrong(), names(page)) == ([], [made.ACCEPTED])
    assert page.locator("#wrong .empty").is_visible()
    for unknown in ("machine=other", "axis.devices=3", "axis.nope=1", "metric=nope"):
        one.open(f"?{unknown}")
        assert wrong() == names(page) == [], unknown
    assert len(names(one.open(f"?machine={made.MACHINE.name}"))) == 8
    page.click("[type=reset]")
    assert wrong() == [made.CRASHED, made.SLOWED]


def test_a_regressions_row_opens_its_explanation(tab, served):
    page = (one := tab(served)).open()
    row = page.locator(".problems li", has_text=made.SLOWED)
    assert "+16 ms ± 1 mask bert.py:64" in row.inner_text()
    one.follow(row.get_by_text("Why it got worse"))
    assert commit(31)[:10] in page.inner_text(".readout")
    why = page.inner_text("#why")
    assert "+16 ms ± 1 mask bert.py:64" in why
    assert "transformers 4.37.2 → 4.38.1" in why
    assert page.locator("#why .frames button").all_text_contents() == ["one step", "train", "mask"]

    # One that is past is folded away, until a link leads to it.
    one.open("changes.html")
    one.follow(page.locator("tr", has_text=made.ACCEPTED).get_by_text("why"))
    assert f"compare {commit(11)[:10]} {commit(12)[:10]} -k gpt" in page.inner_text(".explanation")


def test_newest_and_accepted_read_the_same_on_every_page(tab, project):
    store, rate = store_of(project), {"throughput": made.lone(123456.0, "samples/s", "higher")}
    entries = [made.entry("a", night, 1.0 if night < 8 else 1.5) for night in range(16)]
    entries += [made.entry(case, night, rate) for night in range(16) for case in ("b", "c")]
    entries += [made.entry("b", 15, {}, seconds=9, status="failed")]  # after one that finished
    entries += [made.entry("c", 16, {"throughput": made.lone(100000.0, "samples/s", "higher")})]
    entries += [made.entry("a", 16, 1.5), made.entry("gone", 0, 1.0)]
    store.add(entries)
    at = entries[9].context
    level = made.AcceptedLevel("a", "step_time", made.MACHINE.name, at.commit, at.time, 1.5, "s")
    store.annotate(made.Acceptance("a" * 32, "ci", "intended", at.time, (level,)))
    page = (one := tab(site_of(project), **PHONE)).open("index.html")
    assert page.evaluate(COLLISIONS) == []
    rows = {
        line.get_attribute("href"): line.locator("> span").all_inner_texts()[1:]
        for line in page.locator("a.line").all()
    }
    assert [row[0] for row in rows.values()] == ["1.500 s", "–", "100,000 samples/s", "–"]
    for path, (newest, _, verdict) in rows.items():
        assert one.open(path).locator(".tiles dd").all_inner_texts()[:2] == [verdict, newest]
    pills = [
        one.open(path).locator("tr", has_text="+50.0%").locator(".pill.doubt").all_inner_texts()
        for path in ("changes.html", series_page("a"))
    ]
    assert pills == [["! accepted"]] * 2
    assert rows[series_page("a")][2] == "= unchanged ! accepted"


def test_a_scaling_charts_labels_stay_apart_on_a_phone(tab, project):
    sizes = [(1, 1), (1, 2), (1, 4), (1, 8), (2, 4), (2, 8), (4, 4), (4, 8), (8, 8)]
    store_of(project).add(made.entry(f"a_{nodes}n{each}g", 0, 1.0) for nodes, each in sizes)
    labels = """() => {
      const axis = Bokeh.documents[0].roots()[0].below[0];
      return axis.formatter.doFormat(axis.ticker.ticks);
    }"""
    home = site_of(project)
    assert tab(home, **PHONE).open("scaling.html").evaluate(labels) == [
        str(2**power) for power in range(7)
    ]
    wide = tab(home, viewport={"width": 860, "height": 800}).open("scaling.html")
    assert wide.evaluate(labels)[3] == "1n8g / 2n4g"


def test_a_series_zooms_and_its_points_lead_to_their_runs_and_commits(tab, served):
    page = (one := tab(served)).open(series_page(made.ACCEPTED))
    legend = page.locator(".legend li").all_inner_texts()
    assert legend[1:] == ["level and noise band", "got worse", "accepted", "excluded"]
    assert page.evaluate(X_RANGE) == [0, 38]
    box = page.locator(".plot").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.25, box["y"] + 90)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 120, steps=4)
    page.mouse.up()
    page.wait_for_function("() => location.search.includes('zoom')")
    nights = {commit(night)[:12]: night for night in range(25)}
    first, last = map(nights.get, query(page)["zoom"].split(".."))
    assert 5 < first < 12 < last < 22
    page.mouse.click(box["x"] + box["width"] - 20, box["y"] + 90)
    assert query(page)["point"] == commit(last)[:12]

    page.reload()
    assert one.settled().evaluate(X_RANGE) == [first, last]
    page.locator(".plot").focus()
    for _ in range(last - 12):
        page.keyboard.press("ArrowLeft")
    assert "step of +" in page.inner_text(".readout")
    link = page.locator(".readout a", has_text="commit").get_attribute("href")
    assert link == f"https://forge.invalid/team/model/commit/{commit(12)[:12]}"
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert commit(12)[:10] in one.settled().inner_text(".byline")
    assert "warm-up" in page.locator(".legend").first.inner_text()

    one.open(series_page(made.ACCEPTED) + "?zoom=nonsense&point=-4")
    assert page.evaluate(X_RANGE) == [0, 38]
    assert "No point here is of -4" in page.inner_text(".readout")


def test_every_page_fits_a_phone_and_follows_the_theme(tab, served):
    phone = tab(served, color_scheme="dark", **PHONE)
    pages = ["api", "changes", "compare", "comparisons", "rivals", "scaling", "runs", "index"]
    pages += [f"comparisons/{made.CONFIRMATION}"]
    for path in [*(f"{name}.html" for name in pages), series_page(made.SLOWED)]:
        page = phone.open(path)
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path
        assert page.evaluate(COLLISIONS) == [], path
    ink = "Bokeh.documents.at(-1).roots()[0].left[0].major_label_text_color"
    paper = "getComputedStyle(document.body).backgroundColor"
    dark = page.evaluate(paper), page.evaluate(ink)
    page.tap("[aria-label='Zoom in']")
    assert query(page) == {"zoom": f"{commit(19)[:12]}..{commit(39)[:12]}"}
    page.tap("#theme")
    page.reload()
    assert phone.settled().evaluate(paper) == "rgb(245, 246, 248)" != dark[0]
    assert page.evaluate(ink) != dark[1]


def test_a_site_works_under_a_sub_path_and_shows_any_two_commits(tab, nightly, tmp_path):
    write_site(tmp_path / "team" / "pace", nightly.options(keywords=["bert", "deeplab"]), runs=3)
    with made.hosting(tmp_path) as host:
        page = (one := tab(f"{host}team/pace/")).open()
        one.follow(page.locator(".problems li", has_text="regression").get_by_text("compare"))
        assert "3 cases undecided" in page.inner_text(".banner")
        one.follow(page.get_by_text("swap"))
        assert "3 cases undecided" in page.inner_text(".banner")
        assert query(page) == {"base": commit(31)[:12], "head": commit(30)[:12]}
        page.select_option("[name=base]", commit(3)[:12])
        page.select_option("[name=head]", commit(17)[:12])
        one.follow(page.get_by_role("button", name="Compare"))
        page.locator("#compared table").wait_for()
        assert page.input_value("[name=head]") == commit(17)[:12]
        shown = page.locator("#compared tr:has(td)", has_text="step_time").all_inner_texts()
    judged = made.items(made.client(nightly), "compare", base=commit(3), head=commit(17))
    expected = [
        [
            r["verdict"],
            "step_time",
            *(format_value(r[key], "s") for key in ("base", "head")),
            format_change(r["change"]),
        ]
        for r in judged
        if r["metric"] == "step_time" and r["case"] in (made.CRASHED, made.SLOWED, made.RIVAL)
    ]
    assert sorted(row[2:].split("\t") for row in shown) == sorted(expected)
    assert "failed" in shown[0]


def test_a_site_calls_nothing_missing_from_a_pull_request(tab, project):
    apart = made.entry("a", 3, 1.0, mainline=False)
    store_of(project).add([*(made.entry("a", night, 1.0) for night in range(3)), apart])
    page = tab(site_of(project)).open(f"compare.html?base={commit(0)}&head={commit(3)}")
    assert "not in the history" in page.inner_text("#compared .banner")
    assert page.locator("#compared table").count() == 0


@pytest.mark.parametrize("live", [True, False])
def test_hostile_names_stay_text(tab, project, live):
    entries = made.hostile(store_of(project))

    def visit(one):
        page = one.open("index.html")
        series = page.locator("a.line").evaluate_all("all => all.map(a => a.getAttribute('href'))")
        paths = [f"{name}.html" for name in ("index", "changes", "rivals", "scaling", "runs")]
        paths += [f"runs/{entries[at].uid}.html" for at in (0, -1)]
        paths += ["comparisons.html", f"comparisons/{made.CONFIRMATION}.html"]
        point = urlencode({"point": f"7{HOSTILE}"})
        for path in [*paths, f"{series[1]}?{point}", f"{series[0]}?{point}"]:
            assert SHOWN in one.open(path).text_content("main"), path
            assert page.locator("img, [onerror], [onload], main b:empty").count() == 0
        assert "{{7*7}}" in page.inner_text(".readout")
        page.locator(".readout").get_by_text("compare with").click()
        assert SHOWN in page.locator("#compared table").first.text_content()
        assert page.locator("img").count() == 0

    if live:
        with serving(project) as home:
            visit(tab(home))
    else:
        visit(tab(site_of(project)))


def test_real_runs_show_their_steps_ranks_and_log(tab, project):
    before = "import os\nrank = int(os.environ['RANK'])\nprint('hello <from> rank', rank)"
    script = prints_time("(0.9 if step == 1 else 0.1) * (1 + rank)", before, steps=30)
    suite = "[benchmark.a]\ncommand = 'python t.py'\nmatrix = { devices = [1, 2] }\n"
    project.commit({"t.py": script, "trainpace.toml": suite})
    run_suite(project.options())
    page = (one := tab(site_of(project))).open("runs.html")
    one.follow(page.locator("tr", has_not_text="speed-up").get_by_text("a[devices=2]"))
    assert "steady state, 200.0 ms" in page.locator(".legend").first.inner_text()
    ranks = page.locator("#ranks tbody tr").all_inner_texts()
    assert [("100.0 ms" in row, "straggler" in row) for row in ranks] == [
        (True, False),
        (False, True),
    ]
    assert "hello <from> rank" in page.inner_text(".log")
    assert "50.0%" in one.open("scaling.html").inner_text("table")
    page.locator("figure.chart[data-drawn]").nth(1).wait_for()


def test_the_oneflow_history(tab, project, shared_data):
    import_paths([shared_data / "histories" / "oneflow_nightly.csv"], project.options())
    with serving(project) as served:
        for home in (served, site_of(project, runs=0)):
            page = (one := tab(home)).open("index.html")
            assert len(names(page)) == 22
            assert page.locator("#cases > li:has(use.failed)").count() == 8
            one.follow(page.locator("a.line:has(use.failed)").first)
            assert "failed" in page.inner_text(".legend")
            page.locator("tr", has_text="2022-05-17").get_by_text("compare").click()
            # The other three that crashed that night were built from another commit.
            assert "5 cases failed" in page.locator("#compared .banner").inner_text()
            assert one.open("scaling.html").locator("table").count() == 11
