"""What all pages share: the templates, and the scripts and style sheets."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from trainpace.model.errors import TrainpaceError
from trainpace.model.history import short_id
from trainpace.model.secrets import Redactor, redact
from trainpace.model.units import short_commit
from trainpace.report import html
from trainpace.report.charts import abbreviate
from trainpace.report.comparison import onset, verdict_label
from trainpace.report.history import change_label
from trainpace.report.page import ACCEPTED, one_line
from trainpace.web.charts import sparkline
from trainpace.web.commits import pull_request_link
from trainpace.web.listing import MAX_SEARCH, MIN_OF_HASH, PAGE_SIZE
from trainpace.web.state import axes_of, series_id

# BokehJS styles its canvas with inline styles. No script is inline.
CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'self'"
)
_HASH = re.compile("[0-9a-f]{7,64}")


def render(template: str, root: str, site_version: str | None = None, **values: Any) -> str:
    """`root` leads from the page to the top of the site. A live page has no `site_version`."""
    live = site_version is None
    # Not every browser takes a file's neighbours for its own origin.
    policy = None if live else CONTENT_POLICY.replace("'self'", "'self' file:")
    shared = {"root": root, "live": live, "site_version": site_version, "policy": policy}
    return (
        _templates()
        .get_template(f"{template}.html")
        .render({"commit_links": None} | values | shared)
    )


@functools.cache
def assets() -> dict[str, str]:
    """The scripts and style sheets, by their names under assets/."""
    bokeh = html.bokeh_script()
    if bokeh is None:
        raise TrainpaceError(f"the dashboard needs the web extra; {html.INSTALL_HINT}")
    folder = resources.files(__package__).joinpath("static")
    own = {file.name: file.read_text(encoding="utf-8") for file in folder.iterdir()}
    # Those that a page needs together are one file, which saves a request.
    return own | {
        html.BOKEH_FILE: bokeh,
        "dashboard.css": html.static_file("style.css") + own["dashboard.css"],
        "charts.js": html.static_file("plot.js") + html.static_file("charts.js"),
        **{name: html.static_file(name) for name in ("page.js", "flame.js")},
    }


def version_of(text: str) -> str:
    """The query of a file's address, so that a browser may keep the file until it changes."""
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def script(name: str, value: object) -> str:
    """A page that was opened as a file may load scripts, but may not fetch JSON."""
    return f"{name} = {json.dumps(value, separators=(',', ':'))};\n"


@functools.cache
def asset_path(name: str) -> str:
    return f"assets/{name}?{version_of(assets()[name])}"


def _with_commits(text: str, commits: Iterable[str | None], links: str | None) -> Markup:
    """A sentence of the terminal's, with each of these commits as code, and a link if it can be."""
    whole = {short_commit(name): name for name in commits if name and _HASH.fullmatch(name)}
    code = Markup('<a href="{1}{2}"><code>{0}</code></a>' if links else "<code>{0}</code>")
    words = re.split(r"(\w+)", one_line(redact(text)))
    return Markup().join(code.format(w, links, whole[w]) if w in whole else w for w in words)


@functools.cache
def _templates() -> jinja2.Environment:
    environment, redactor = html.templates(__package__), Redactor()
    printable = environment.finalize or str
    # All that a page prints passes here, but for markup, which is made of what the store gave.
    environment.finalize = lambda value: printable(
        redactor.text(value) if type(value) is str else value
    )
    functions = (
        *(abbreviate, asset_path, axes_of, change_label, onset, pull_request_link),
        *(series_id, short_commit, sparkline, verdict_label),
    )
    environment.globals |= {function.__name__: function for function in functions}
    environment.globals |= {"ACCEPTED": ACCEPTED, "PAGE_SIZE": PAGE_SIZE}
    environment.globals |= {"MAX_SEARCH": MAX_SEARCH, "MIN_OF_HASH": MIN_OF_HASH}
    environment.filters |= {"short_id": short_id, "with_commits": _with_commits}
    environment.tests["hash"] = _HASH.fullmatch
    return environment
