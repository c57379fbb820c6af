"""Pages as HTML: one file that needs nothing else, and the templates that the dashboard shares."""

import base64
import functools
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from trainpace.model.causes import Flame
from trainpace.model.comparison import Report
from trainpace.model.run import Run
from trainpace.model.units import format_change, format_duration, format_value
from trainpace.report.charts import (
    MARK_NAMES,
    SIDE,
    Chart,
    Gallery,
    chart_data,
    galleries,
    round_charts,
    sketch,
)
from trainpace.report.comparison import comparison_page
from trainpace.report.page import MARKS, Page, count, one_line

INSTALL_HINT = "install it with: pip install '.[web]' (in trainpace's own folder)"
BOKEH_FILE = "bokeh.min.js"
MAX_FIGURES = 120  # in one report, which bounds its size and the time that a browser takes
_JSON_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&"}


@dataclass(frozen=True)
class Section:
    """One page of an HTML file, with its figures."""

    page: Page
    galleries: Sequence[Gallery] = ()
    title: str = ""
    code: Sequence[str] = ()  # lines to quote above it


def html(sections: Sequence[Section], title: str = "") -> Iterator[str]:
    """The file. Without the web extra, its charts stay the sketches that the page holds anyway."""
    sections = list(map(_within_bounds, sections))
    has_charts = any(
        isinstance(figure, Chart)
        for section in sections
        for gallery in section.galleries
        for figure in gallery.figures
    )
    library = bokeh_script() if has_charts else None
    scripts = [static_file("page.js")]
    if any(isinstance(f, Flame) for s in sections for g in s.galleries for f in g.figures):
        scripts.append(static_file("flame.js"))
    if library:
        scripts += [_inline(library), static_file("plot.js"), static_file("charts.js")]
    allowed = " ".join(f"'sha256-{_digest(script)}'" for script in scripts)
    template = templates().get_template("report.html")
    return template.generate(
        title=title,
        sections=sections,
        style=Markup(static_file("style.css")),
        scripts=list(map(Markup, scripts)),
        policy=f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data:; base-uri 'none'",
        install_hint=INSTALL_HINT if has_charts and not library else None,
    )


def demo_section(
    message: str, diff: str, report: Report, last_round: tuple[Run, Run] | None
) -> Section:
    """One commit of the demo. Its repository may be gone by then, so it has no next steps."""
    figures = galleries(report)
    if last_round and (charts := round_charts(*last_round)):
        figures.append(Gallery("The last round", charts))
    page = replace(comparison_page(report), next_steps=())
    return Section(page, figures, f"Commit: {message}", diff.splitlines())


def _within_bounds(section: Section) -> Section:
    kept, room = [], MAX_FIGURES
    for gallery in section.galleries:
        if room > 0:
            kept.append(replace(gallery, figures=gallery.figures[:room]))
        room -= len(gallery.figures)
    if room >= 0:
        return section
    note = f"a report draws {MAX_FIGURES} figures, so {-room:,} are left out; choose with -k"
    page = replace(section.page, notes=[*section.page.notes, note])
    return replace(section, page=page, galleries=kept)


def _inline(script: str) -> str:
    """As a browser will read it, so that its hash holds, and with nothing that ends a script."""
    return re.sub(r"(?i)<(?=/script|!--)", r"\\x3c", script.replace("\r\n", "\n"))


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


@functools.cache
def static_file(name: str) -> str:
    """The style sheet or one of the scripts."""
    return resources.files(__package__).joinpath("static", name).read_text(encoding="utf-8")


def bokeh_script() -> str | None:
    """BokehJS as its makers ship it, if it is installed. The Python package is never imported."""
    spec = importlib.util.find_spec("bokeh")
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        file = Path(folder, "server", "static", "js", BOKEH_FILE)
        if file.is_file():
            return file.read_text(encoding="utf-8")
    return None


@functools.cache
def templates(*packages: str) -> jinja2.Environment:
    """Jinja, set up so that users' text stays text.

    It finds the report's templates, and those in the `templates` folder of each of `packages`.
    """
    loaders = [jinja2.PackageLoader(package) for package in (*packages, __package__)]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=_printable,
    )
    environment.filters |= {
        "value": format_value,
        "change": format_change,
        "duration": format_duration,
        "counted": count,
        "data": _script_data,
        "lines": _preformatted,
        "worded": _with_code,
        "chart_data": chart_data,
        "sketch": sketch,
    }
    environment.tests["chart"] = lambda figure: isinstance(figure, Chart)
    environment.tests["flame"] = lambda figure: isinstance(figure, Flame)
    environment.globals |= {"MARKS": MARKS, "MARK_NAMES": MARK_NAMES, "SIDE": SIDE}
    return environment


def _printable(value: object) -> object:
    """No control character, lone surrogate or change of writing direction reaches a page."""
    return one_line(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _script_data(value: object) -> Markup:
    """JSON that cannot end the script element that holds it."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return Markup(text.translate(_JSON_ESCAPES))


def _preformatted(lines: list[str]) -> Markup:
    return Markup("\n").join(one_line(line.expandtabs(4)) for line in lines)


def _with_code(text: str) -> Markup:
    """What stands between backticks is a command."""
    parts = enumerate(re.split("`([^`]+)`", one_line(text)))
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in parts)
