"""The live dashboard's routes, and what every request must meet."""

import contextlib
import functools
import ipaddress
import re
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from markupsafe import Markup
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainpace import __version__
from trainpace.model.errors import NotFound, TrainpaceError
from trainpace.model.options import Options
from trainpace.model.secrets import redact
from trainpace.suite.project import Project
from trainpace.web.api import Refusal, Words, api_routes
from trainpace.web.listing import Search
from trainpace.web.pages import TOP_PAGES, Pages
from trainpace.web.rendering import CONTENT_POLICY, asset_path, assets, render
from trainpace.web.state import DashboardState, stamp_of

_PageNumber = Annotated[int, Query(ge=1)]
_KEYED_PAGES = {
    "series": Pages.series,
    "runs": Pages.run,
    "rivals": Pages.rivals,
    "comparisons": Pages.comparison,
}
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript"}
_SECURITY_HEADERS = {
    "content-security-policy": f"{CONTENT_POLICY}; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
}
_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?", re.ASCII)


def make_app(options: Options, repo_url: str | None, bound: str, names: Iterable[str]) -> ASGIApp:
    """`bound` is the address that it listens on, and `names` are further ones to answer to."""
    live = _LivePages(options, repo_url)
    app = FastAPI(
        title="trainpace",
        version=__version__,
        summary="The stored runs and their verdicts, read-only.",
        docs_url=None,  # FastAPI's own pages load from a CDN
        redoc_url=None,
        redirect_slashes=False,
    )
    app.include_router(api_routes(live.now))
    for kind in (HTTPException, RequestValidationError, TrainpaceError):
        app.add_exception_handler(kind, _refusal)
    get = functools.partial(app.get, include_in_schema=False)
    for path, page in {"": Pages.overview, **TOP_PAGES}.items():
        get(f"/{path}")(live.top_page(page))
    for folder, keyed in _KEYED_PAGES.items():
        get(f"/{folder}/{{key}}.html")(live.keyed_page(keyed))
    get("/compare.html")(live.compare_page)
    get("/runs.html")(live.runs_page)
    get("/comparisons.html")(live.comparisons_page)
    get("/api.html")(lambda: HTMLResponse(render("api", "", api=app.openapi())))
    get("/docs")(lambda: RedirectResponse("api.html"))
    get("/assets/{name}")(_asset)
    return _Guard(app, bound, names)


class _LivePages:
    """The pages of the store as it is now, lent to one request at a time."""

    def __init__(self, options: Options, repo_url: str | None) -> None:
        self._options, self._repo_url = options, repo_url
        self._project, self._lock = Project.find(options), threading.Lock()
        self._stamp = stamp_of(options, self._project)
        self._pages = Pages(DashboardState(options, repo_url))
        self._rendered: dict[Callable[[Pages], str], str] = {}

    @contextlib.contextmanager
    def now(self) -> Iterator[Pages]:
        with self._lock:
            if (stamp := stamp_of(self._options, self._project)) != self._stamp:
                state = DashboardState(self._options, self._repo_url, self._pages.state.fits)
                self._pages = Pages(state, earlier=self._pages)
                self._stamp, self._rendered = stamp, {}
            yield self._pages

    def top_page(self, page: Callable[[Pages], str]) -> Callable[[], Response]:
        def route() -> Response:
            with self.now() as pages:
                if page not in self._rendered:
                    self._rendered[page] = page(pages)
                return HTMLResponse(self._rendered[page])

        return route

    def keyed_page(self, page: Callable[[Pages, str], str]) -> Callable[[str], Response]:
        def route(key: str) -> Response:
            with self.now() as pages:
                return HTMLResponse(page(pages, key))

        return route

    def runs_page(self, q: Words = "", page: _PageNumber = 1, status: str = "") -> Response:
        with self.now() as pages:
            return HTMLResponse(pages.runs(Search(q, page, {"status": status})))

    def comparisons_page(
        self, q: Words = "", page: _PageNumber = 1, kind: str = "", verdict: str = ""
    ) -> Response:
        with self.now() as pages:
            search = Search(q, page, {"kind": kind, "verdict": verdict})
            return HTMLResponse(pages.comparisons(search))

    def compare_page(self, base: str = "", head: str = "") -> Response:
        """By default the main line's newest commit, against the one before."""
        with self.now() as pages:
            commits = pages.state.commits
            if len(commits.all) < 2:
                return HTMLResponse(pages.compare())
            try:
                after = commits.find(head) if head else commits.newest()
                before = commits.find(base) if base else pages.bases.get(after)
            except NotFound as error:
                return HTMLResponse(pages.compare(base, head, problem=str(error)), 404)
            if before is None or before == after:
                problem = "choose two different commits"
                return HTMLResponse(pages.compare(base, head, problem=problem), 422)
            before, after = pages.as_measured(before, after)
            pair = Markup(pages.pair(before, after))
            return HTMLResponse(pages.compare(before.name, after.name, pair=pair))


def _asset(name: str, request: Request) -> Response:
    if name not in assets():
        raise HTTPException(404)
    lasting = {"cache-control": "max-age=31536000, immutable"}
    headers = lasting if asset_path(name) == f"assets/{name}?{request.url.query}" else None
    return Response(assets()[name], 200, headers, _MEDIA_TYPES[name.rpartition(".")[2]])


def _refusal(request: Request, error: Exception) -> Response:
    """Any other TrainpaceError is about the store or the suite, which the request cannot mend."""
    status, detail = 404 if isinstance(error, NotFound) else 503, redact(str(error))
    if isinstance(error, HTTPException):
        status = error.status_code
        detail = "there is nothing at this address" if status == 404 else error.detail
    elif isinstance(error, RequestValidationError):
        status = 422
        detail = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    path = request.scope["raw_path"].decode("latin-1")
    if path.startswith("/api/"):
        return JSONResponse(vars(Refusal(detail.encode(errors="replace").decode())), status)
    root = "../" * (path.count("/") - 1)
    return HTMLResponse(render("refusal", root, status=status, detail=detail), status)


class _Guard:
    """Lets only requests through that read, and that name this server; and adds the headers.

    Another site can point its own name at this server, and then read it from a visitor's browser
    (DNS rebinding). So a request must be for a name that is known to be ours.
    """

    def __init__(self, app: ASGIApp, bound: str, names: Iterable[str]) -> None:
        self._app, self._exposed = app, not is_loopback(bound)
        own_names = [bound, socket.gethostname()] if self._exposed else []
        self._names = {_host_name(name) or name for name in (*own_names, *names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                # Under no-cache, Back would show a page again without asking.
                headers.setdefault("cache-control", "no-store")
            await send(message)

        app = self._app
        if scope["type"] == "http":
            if not self._is_ours(_host_name(Headers(scope=scope).get("host", ""))):
                text = "This is not one of the dashboard's host names. Add it with --allow-host.\n"
                app = PlainTextResponse(text, 400)
            elif scope["method"] not in ("GET", "HEAD"):
                text = "The dashboard is read-only.\n"
                app = PlainTextResponse(text, 405, {"allow": "GET, HEAD"})
            else:  # the server leaves the body out for HEAD
                scope = {**scope, "method": "GET"}
        await app(scope, receive, send_with_headers)

    def _is_ours(self, name: str | None) -> bool:
        if name is None:
            return False
        return is_loopback(name) or name in self._names or bool(self._exposed and _address(name))


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _host_name(header: str) -> str | None:
    match = _HOST_HEADER.fullmatch(header.lower())
    return (match[1] or match[2]) if match else None


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
