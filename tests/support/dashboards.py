"""Made-up histories for the dashboard, and its server as a user starts it."""

import asyncio
import contextlib
import functools
import hashlib
import html
import http.server
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np

from trainpace.model.causes import Cause, Flame, FlameNode
from trainpace.model.comparison import Report, Result, Side
from trainpace.model.history import Acceptance, AcceptedLevel, Exclusion
from trainpace.model.machine import Machine
from trainpace.model.packages import PackageChange
from trainpace.model.round import Occasion, PullRequest, StoredReport
from trainpace.model.run import Context, Run, Series
from trainpace.store.database import Location
from trainpace.store.rows import StoredRun
from trainpace.store.store import Store
from trainpace.web.app import make_app
from trainpace.web.site import write_site
from trainpace.web.state import page_id

START = datetime(2026, 3, 1, 2, tzinfo=UTC)
MACHINE = Machine("EPYC 7763", 64, 515_000, "A100", 8, "550.54", "Linux", "a100-nightly")
NIGHTS = 40
SLOWED = "bert[framework=torch]"  # 8% slower from night 31 on
RIVAL = "bert[framework=paddle]"  # takes 1.25 times as long
CRASHED = "deeplab"  # out of memory on the last night
ACCEPTED = "gpt"  # 6% slower from night 12 on, which was accepted; night 25 is excluded
CONFIRMATION = "d" * 32  # the report that has the cause of the slowdown
HOSTILE = (
    "</script><img src=x onerror=alert(1)><svg onload=alert(2)>"
    "\"'`$$\\frac$$ {{7*7}} ../../x?a=1&b#c%00 \u202e<!--"
)


def commit(night):
    return hashlib.sha1(str(night).encode()).hexdigest()


def store_of(project):
    return Store(Location.of(str(project / ".trainpace")))


def lone(value, unit="s", better="lower"):
    return Series(unit, better, np.zeros(1, np.int64), np.array([value]), value=value)


def entry(case, night, metrics, machine=MACHINE, mainline=True, seconds=0, **settings):
    """`metrics` may be a step time alone."""
    metrics = metrics if isinstance(metrics, dict) else {"step_time": lone(metrics)}
    time = START + timedelta(days=night, seconds=seconds)
    context = Context(time, machine, commit(night), False, mainline, {"torch": "2.13.0"})
    return StoredRun(Run(case, settings.pop("status", "ok"), metrics, **settings), context)


def _metrics(chance, seconds, memory):
    seconds *= np.exp(chance.normal(0, 0.004))
    steps = np.arange(1, 121)
    times = seconds * (np.exp(chance.normal(0, 0.01, 120)) + 3 * np.exp(-steps / 1.5))
    losses = 2 + 5 * np.exp(-steps / 25) + chance.normal(0, 0.04, 120)
    return {
        "step_time": Series("s", "lower", steps, times, warmup=9, value=float(times[9:].mean())),
        "gpu_memory": lone(memory, "MiB"),
        "loss": Series("", "lower", steps, losses, value=float(losses[-30:].mean())),
    }


def nightly(store):
    """Forty nights of a suite. The last has three launches of each case."""
    chance, entries = np.random.default_rng(1), []
    for night in range(NIGHTS):
        last = night == NIGHTS - 1
        cases = {
            SLOWED: (0.212 * (1.08 if night >= 31 else 1), 18_204),
            RIVAL: (0.212 * 1.25, 19_630),
            CRASHED: (0.384, 27_066),
            ACCEPTED: (0.540 * (1.06 if night >= 12 else 1) * (1.4 if night == 25 else 1), 35_112),
            **{
                f"resnet50[devices={devices}]": (seconds * (0.93 if night >= 20 else 1), 11_480)
                for devices, seconds in ((1, 0.131), (2, 0.135), (4, 0.141), (8, 0.156))
            },
        }
        for case, level in cases.items():
            if case == CRASHED and (last or night == 17):
                cause = "CUDA out of memory. Tried to allocate 2.10 GiB"
                entries.append(entry(case, night, {}, status="oom", cause=cause, tail=(cause,)))
            else:
                entries += (
                    entry(case, night, _metrics(chance, *level), seconds=60 * launch)
                    for launch in range(3 if last else 1)
                )
    store.add(entries)
    own = [one for one in entries if one.run.source == ACCEPTED]
    at, value = own[16].context, own[16].run.value("step_time")
    level = AcceptedLevel(ACCEPTED, "step_time", MACHINE.name, at.commit, at.time, value, "s")
    store.annotate(
        Acceptance("a" * 32, "ci", "the longer context is intended", at.time, (level,)),
        Exclusion("b" * 32, "ci", "the node was shared", own[25].context.time, (own[25].uid,)),
    )
    store.add_report(_confirmation())
    return entries


def _confirmation():
    """What `check --confirm` stored of the slowed case."""
    why = Cause("function", "mask", "bert.py:64", 0.001, 0.017, "s", 0.015, 0.017)
    slowed = Result(SLOWED, "step_time", "regression", "s", "lower", 0.212, 0.229, 0.08, 0.07, 0.09)
    slowed = replace(slowed, tolerance=0.02, speed=True, why=(why,))
    nodes = FlameNode(0, "train", "bert.py:9", 0.212, 0.229), FlameNode(1, *astuple(why)[1:5])
    report = Report(
        (slowed,),
        tuple(Side(commit(night)[:10], commit(night)) for night in (30, 38)),
        MACHINE,
        "trainpace check --confirm",
        flames=(Flame(SLOWED, "", nodes),),
        packages=(PackageChange("transformers", "4.37.2", "4.38.1"),),
    )
    return StoredReport(CONFIRMATION, START + timedelta(days=38, hours=1), report)


def hostile(store):
    """Markup in every text that a page shows, with a regression, a crash, rivals and sizes."""
    machine = Machine(HOSTILE, 1, 1, HOSTILE, 1, HOSTILE, HOSTILE, HOSTILE)
    steps, entries = np.arange(3), []
    for night in range(12):
        for devices, axis in ((1, "a"), (2, "a"), (1, "<b>")):
            seconds = 1.0 if night < 7 else 1.5
            odd = Series(HOSTILE, "lower", steps, np.full(3, 2.0), value=2.0)
            crashed = night == 11 and axis != "a"
            run = Run(
                f"{HOSTILE}[devices={devices},x={axis}]",
                "failed" if crashed else "ok",
                {"step_time": lone(seconds), HOSTILE: odd},
                HOSTILE,
                HOSTILE if crashed else None,
                (HOSTILE,),
                (HOSTILE,),
            )
            time = START + timedelta(days=night)
            software = {HOSTILE: f"{night < 7}{HOSTILE}"}
            entries.append(
                StoredRun(run, Context(time, machine, f"{night}{HOSTILE}", False, True, software))
            )
    store.add(entries)
    store.annotate(Exclusion("c" * 32, HOSTILE, HOSTILE, START, (entries[0].uid,)))
    why = Cause("function", HOSTILE, HOSTILE, 1.0, 1.5, "s", code=HOSTILE)
    slowed = Result(entries[0].run.source, "step_time", "regression", cause=HOSTILE, why=(why,))
    sides = tuple(Side(HOSTILE, f"{night}{HOSTILE}") for night in (6, 7))
    flame = Flame(slowed.case, HOSTILE, (FlameNode(0, HOSTILE, HOSTILE, 1, 1.5),))
    report = Report((slowed,), sides, machine, HOSTILE, flames=(flame,))
    occasion = Occasion(HOSTILE, PullRequest("github", 7, HOSTILE))
    store.add_report(StoredReport(CONFIRMATION, START, report, occasion))
    return entries


@contextlib.contextmanager
def serving(project, *arguments):
    """Gives its address."""
    with project.start("serve", "--port", "0", *arguments) as server:
        try:
            line = server.stdout.readline().decode()
            assert "http://127.0.0.1:" in line, line
            yield re.search(r"http://\S+/", line)[0]
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait() == 0


def site_of(project, **settings):
    """Writes it, and gives its address as a file."""
    write_site(project / "a site", project.options(), **settings)
    return (project / "a site").as_uri() + "/"


@contextlib.contextmanager
def hosting(folder):
    """As GitHub Pages does, which lets a browser keep every file for ten minutes."""

    class Pages(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            del self.headers["if-modified-since"]  # a test writes its sites within one second
            return super().send_head()

        def end_headers(self):
            self.send_header("cache-control", "max-age=600")
            super().end_headers()

        def log_message(self, *_):
            pass

    handler = functools.partial(Pages, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def text_of(page):
    """Of a page's HTML."""
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<main")[2])).split())


class _Direct(httpx.BaseTransport):
    """In a thread, since Playwright has the main one's event loop."""

    def __init__(self, app):
        self._transport = httpx.ASGITransport(app)

    def handle_request(self, request):
        async def ask():
            answer = await self._transport.handle_async_request(request)
            return httpx.Response(
                answer.status_code, headers=answer.headers, content=await answer.aread()
            )

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, ask()).result()


def client(project, bound="127.0.0.1", names=(), **options):
    """The server's whole application, with no socket."""
    app = make_app(project.options(**options), None, bound, names)
    return httpx.Client(base_url="http://127.0.0.1", transport=_Direct(app))


def items(api, path, **query):
    answer = api.get(f"/api/{path}", params={"limit": 1000, **query})
    assert answer.status_code == 200, answer.text
    return answer.json()["items"]


def series_page(case, metric="step_time", unit="s"):
    return f"series/{page_id(case, metric, MACHINE.name, unit.lower())}.html"
