"""The dashboard across the night on which hooks changed what a series' values mean."""

from support.dashboards import client, items
from track.test_bases import EPOCHS, STEPS, checked, logged, stepped


def test_the_dashboard_shows_both_series_and_compares_neither_with_the_other(project):
    checked(project, *logged(EPOCHS), *stepped(STEPS, 9))
    browser = client(project)
    listed = items(browser, "series")
    shown = [(series["basis"], series["points"], series["verdict"]) for series in listed]
    assert shown == [("hook", 8, "unchanged"), ("log", 8, "unchanged")]
    assert "last measured on 2026-03-08" in browser.get(f"/series/{listed[1]['id']}.html").text
    (speed,) = items(browser, "compare", base="c8", head="c9")
    assert (speed["verdict"], speed["change"]) == ("new", None)
    assert "step hooks" in speed["cause"]
