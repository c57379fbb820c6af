"""Stand-ins for GitHub's and GitLab's REST APIs on loopback, as strict as their docs say."""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlencode

REPO = "acme/models"
PROJECT = "acme/ml/models"
BOT = {"login": "github-actions[bot]", "type": "Bot"}
PERSON = {"login": "maintainer", "type": "User"}


class Reply(Exception):
    def __init__(self, status, body=None, headers=None):
        self.status, self.body, self.headers = status, body, headers or {}


@dataclass
class Fault:
    """`reply` is a Reply, "drop" (the connection) or "hang". With `after`, the request works."""

    request: str
    reply: object
    times: int = 1
    after: bool = False


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: object
    user: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.method} {self.path}"


class Service:
    page_size = None
    routes = ()

    def __init__(self):
        self.requests, self.faults, self.ids = [], [], count(1000)
        self.link_root = None  # as a proxy can make it
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def fail(self, request, reply, times=1, after=False):
        self.faults.append(Fault(request, reply, times, after))

    def sent(self, pattern):
        return [one for one in self.requests if re.search(pattern, str(one))]

    def paged(self, request, items):
        size = min(int(request.query.get("per_page", self.page_size)), 100)
        page, last = int(request.query.get("page", 1)), max(-(-len(items) // size), 1)
        links = {"prev": page - 1, "next": page + 1, "last": last, "first": 1}
        root = self.link_root or self.url
        header = ", ".join(
            f'<{root}{request.path}?{urlencode({**request.query, "page": n})}>; rel="{rel}"'
            for rel, n in links.items()
            if 1 <= n <= last and n != page
        )
        return Reply(
            200, items[(page - 1) * size : page * size], {"Link": header} if header else {}
        )

    def _serve(self, request):
        try:
            self.authorise(request)
            for method, pattern, name in self.routes:
                if method == request.method and (found := re.fullmatch(pattern, request.path)):
                    return getattr(self, name)(request, *found.groups())
            return Reply(404, {"message": "Not Found"})
        except Reply as reply:
            return reply

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            due = (one for one in self.faults if one.times and re.search(one.request, str(request)))
            fault = next(due, None)
            reply = self._serve(request) if fault is None or fault.after else None
            if fault:
                fault.times -= 1
        return fault.reply if fault else reply

    def _handler(service):
        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                is_json = self.headers.get("Content-Type") == "application/json"
                path, _, query = self.path.partition("?")
                body = json.loads(data) if is_json else {}
                request = Request(self.command, path, dict(parse_qsl(query)), self.headers, body)
                reply = service._answer(request)
                if reply == "hang":
                    service._closing.wait(60)
                if isinstance(reply, Reply):
                    text = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
                    data = b"" if reply.body is None else text.encode()
                    self.send_response_only(reply.status)
                    for name, value in {"Content-Length": len(data), **reply.headers}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(data)

            do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = answer

        return Handler


def _invalid(message):
    return Reply(422, {"message": "Validation Failed", "errors": [{"message": message}]})


def _text(request, key, most):
    text = request.body.get(key)
    if not isinstance(text, str) or not text.strip():
        raise _invalid(f"{key} is missing")
    if len(text) > most:
        raise _invalid(f"{key} is too long (maximum is {most} characters)")
    return text


class GitHub(Service):
    TOKEN, FORK_TOKEN = "actions-token-0123456789", "read-only-token-0123456789"
    APP_TOKEN, USER_TOKEN = "app-token-0123456789", "personal-token-0123456789"
    page_size = 30
    routes = (
        ("GET", "/user", "get_user"),
        ("POST", "/graphql", "viewer"),
        ("GET", f"/repos/{REPO}/pulls", "list_pulls"),
        ("GET", rf"/repos/{REPO}/pulls/(\d+)", "get_pull"),
        ("GET", f"/repos/{REPO}/issues", "list_issues"),
        ("POST", f"/repos/{REPO}/issues", "create_issue"),
        ("PATCH", rf"/repos/{REPO}/issues/(\d+)", "update_issue"),
        ("GET", rf"/repos/{REPO}/issues/(\d+)/comments", "list_comments"),
        ("POST", rf"/repos/{REPO}/issues/(\d+)/comments", "create_comment"),
        ("PATCH", rf"/repos/{REPO}/issues/comments/(\d+)", "update_comment"),
        ("DELETE", rf"/repos/{REPO}/issues/comments/(\d+)", "delete_comment"),
        ("POST", rf"/repos/{REPO}/statuses/(\w+)", "create_status"),
    )

    def __init__(self):
        super().__init__()
        self.issues, self.pulls, self.statuses = {}, {}, []
        self._comments = {}
        self.denied = None  # a pattern of the requests that the token has no permission for

    def add_issue(self, title, body, user=PERSON, labels=()):
        number = len(self.issues) + 1
        self.issues[number] = {
            **{"number": number, "title": title, "body": body, "user": user, "state": "open"},
            "labels": [{"name": name} for name in labels],
            "html_url": f"https://github.invalid/{REPO}/issues/{number}",
        }
        return self.issues[number]

    def add_pull(self, sha, repo=REPO, branch="faster"):
        issue = self.add_issue("A change", None)
        issue["pull_request"] = {"url": "a pull request"}
        self.pulls[issue["number"]] = pull = {
            **{"number": issue["number"], "labels": issue["labels"], "merge_commit_sha": "e" * 40},
            "head": {"sha": sha, "ref": branch, "repo": {"full_name": repo}},
            "base": {"sha": "0" * 40, "ref": "main", "repo": {"full_name": REPO}},
        }
        return pull

    def add_comment(self, number, body, user=PERSON):
        key = next(self.ids)
        url = f"{self.issues[number]['html_url']}#issuecomment-{key}"
        self._comments[key] = {"id": key, "body": body, "user": user, "html_url": url, "on": number}
        return self._comments[key]

    def comments(self, number):
        return [one for one in self._comments.values() if one["on"] == number]

    def authorise(self, request):
        if not request.headers.get("User-Agent"):
            raise Reply(403, "Request forbidden by administrative rules.")
        if request.headers.get("X-GitHub-Api-Version", "2022-11-28") != "2022-11-28":
            raise Reply(400, {"message": "Unsupported API version"})
        users = {self.TOKEN: BOT, self.FORK_TOKEN: BOT, self.USER_TOKEN: PERSON}
        users[self.APP_TOKEN] = {"login": "speed-app[bot]", "type": "Bot"}
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in users:
            raise Reply(401, {"message": "Bad credentials"})
        request.user = users[token]
        read_only = token == self.FORK_TOKEN and request.method != "GET"
        if read_only or (self.denied and re.search(self.denied, str(request))):
            raise self._forbidden()

    def _forbidden(self):
        limits = {"x-ratelimit-remaining": 998, "x-ratelimit-reset": 4_000_000_000}
        return Reply(403, {"message": "Resource not accessible by integration"}, limits)

    def _find(self, things, key):
        if int(key) not in things:
            raise Reply(404, {"message": "Not Found"})
        return things[int(key)]

    def get_user(self, request):
        return self._forbidden() if request.user["type"] == "Bot" else Reply(200, request.user)

    def viewer(self, request):
        return Reply(200, {"data": {"viewer": {"login": request.user["login"]}}})

    def list_pulls(self, request):
        def head(pull):
            return f"{pull['head']['repo']['full_name'].split('/')[0]}:{pull['head']['ref']}"

        pulls = reversed(self.pulls.values())
        return self.paged(
            request, [p for p in pulls if request.query.get("head") in (None, head(p))]
        )

    def get_pull(self, request, number):
        return Reply(200, self._find(self.pulls, number))

    def list_issues(self, request):
        query = request.query
        found = [
            issue
            for issue in reversed(self.issues.values())
            if query.get("state", "open") in ("all", issue["state"])
            and query.get("creator") in (None, issue["user"]["login"])
            and ("labels" not in query or {"name": query["labels"]} in issue["labels"])
        ]
        return self.paged(request, found)

    def create_issue(self, request):
        title, body = _text(request, "title", 256), _text(request, "body", 65_536)
        return Reply(201, self.add_issue(title, body, request.user, request.body.get("labels", ())))

    def update_issue(self, request, number):
        issue = self._find(self.issues, number)
        if "body" in request.body:
            _text(request, "body", 65_536)
        if request.body.get("state", "open") not in ("open", "closed"):
            raise _invalid("state is invalid")
        issue.update(request.body)
        return Reply(200, issue)

    def list_comments(self, request, number):
        return self.paged(request, self.comments(self._find(self.issues, number)["number"]))

    def create_comment(self, request, number):
        number, body = self._find(self.issues, number)["number"], _text(request, "body", 65_536)
        return Reply(201, self.add_comment(number, body, request.user))

    def update_comment(self, request, key):
        """Write access is enough to edit anyone's comment."""
        self._find(self._comments, key)["body"] = _text(request, "body", 65_536)
        return Reply(200, self._comments[int(key)])

    def delete_comment(self, request, key):
        del self._comments[self._find(self._comments, key)["id"]]
        return Reply(204)

    def create_status(self, request, sha):
        if not re.fullmatch("[0-9a-f]{40}", sha):
            raise Reply(422, {"message": f"No commit found for SHA: {sha}"})
        if request.body.get("state") not in ("error", "failure", "pending", "success"):
            raise _invalid("state is not included in the list")
        if max(_text(request, "description", 140)) > "\uffff":
            raise _invalid("description doesn't accept 4-byte Unicode")
        if not request.body.get("target_url", "http").startswith("http"):
            raise _invalid("target_url must use http(s) scheme")
        self.statuses.append({"sha": sha, **request.body})
        return Reply(201, self.statuses[-1])


class GitLab(Service):
    TOKEN, READ_TOKEN = "project-token-0123456789", "read-api-token-0123456789"
    OTHER_TOKEN = "another-bots-token-0123456789"
    page_size = 20
    _PROJECT = f"/api/v4/projects/(?:42|{PROJECT.replace('/', '%2F')})"
    _NOTES = rf"{_PROJECT}/(merge_requests/7|issues/\d+)/notes"
    routes = (
        ("GET", "/api/v4/user", "get_user"),
        ("GET", f"{_PROJECT}/merge_requests/7", "get_request"),
        ("GET", f"{_PROJECT}/issues", "list_issues"),
        ("POST", f"{_PROJECT}/issues", "create_issue"),
        ("PUT", rf"{_PROJECT}/issues/(\d+)", "update_issue"),
        ("GET", _NOTES, "list_notes"),
        ("POST", _NOTES, "create_note"),
        ("PUT", rf"{_NOTES}/(\d+)", "update_note"),
        ("DELETE", rf"{_NOTES}/(\d+)", "delete_note"),
    )

    def __init__(self):
        super().__init__()
        self.notes, self.quick_actions = [], []  # the merge request's notes
        self.issues, self.has_issues = {}, True
        self._threads = {"merge_requests/7": self.notes}
        self.merge_request = {"iid": 7, "sha": "b" * 40, "labels": []}
        self.merge_request["web_url"] = f"https://gitlab.invalid/{PROJECT}/-/merge_requests/7"

    def add_note(self, body, author=2, system=False, on="merge_requests/7"):
        note = {"id": next(self.ids), "body": body, "author": {"id": author}, "system": system}
        self._threads[on].append(note)
        return note

    def add_issue(self, title, description, author=2, labels=()):
        iid = len(self.issues) + 1
        self._threads[f"issues/{iid}"] = []
        self.issues[iid] = {
            **{"id": next(self.ids), "iid": iid, "title": title, "description": description},
            **{"author": {"id": author}, "state": "opened", "labels": list(labels)},
            "web_url": f"https://gitlab.invalid/{PROJECT}/-/issues/{iid}",
        }
        return self.issues[iid]

    def comments(self, iid):
        return [note for note in self._threads[f"issues/{iid}"] if not note["system"]]

    def authorise(self, request):
        token = request.headers.get("PRIVATE-TOKEN")
        users = {self.TOKEN: 1, self.READ_TOKEN: 1, self.OTHER_TOKEN: 3}
        if token not in users:
            raise Reply(401, {"message": "401 Unauthorized"})
        request.user = {"id": users[token]}
        if token == self.READ_TOKEN and request.method != "GET":
            raise Reply(403, {"error": "insufficient_scope"})
        if "/issues" in request.path and not self.has_issues:
            raise Reply(403, {"message": "403 Forbidden"})

    def get_user(self, request):
        return Reply(200, {**request.user, "username": "project_42_bot"})

    def get_request(self, request):
        return Reply(200, self.merge_request)

    def list_issues(self, request):
        query = request.query
        state = self._word(query, "state", ("all", "opened", "closed"))
        found = [
            issue
            for issue in reversed(self.issues.values())
            if state in (None, "all", issue["state"])
            and query.get("author_id") in (None, str(issue["author"]["id"]))
            and set(filter(None, query.get("labels", "").split(","))) <= set(issue["labels"])
        ]
        return self.paged(request, found)

    def create_issue(self, request):
        title, labels = request.body.get("title", ""), request.body.get("labels", "")
        if not 0 < len(title) <= 255:
            raise Reply(400, {"message": {"title": ["is too long (maximum is 255 characters)"]}})
        description = self._markdown(request, "description", 1_048_576)
        return Reply(201, self.add_issue(title, description, request.user["id"], labels.split(",")))

    def update_issue(self, request, iid):
        self._thread(f"issues/{iid}")
        issue = self.issues[int(iid)]
        if not request.body.keys() & {"description", "state_event"}:
            raise Reply(400, {"error": "at least one parameter must be provided"})
        if "description" in request.body:
            issue["description"] = self._markdown(request, "description", 1_048_576)
        if event := self._word(request.body, "state_event", ("close", "reopen")):
            issue["state"] = "closed" if event == "close" else "opened"
            self.add_note(issue["state"], request.user["id"], system=True, on=f"issues/{iid}")
        return Reply(200, issue)

    def list_notes(self, request, on):
        order = 1 if request.query.get("sort") == "asc" else -1
        return self.paged(request, self._thread(on)[::order])

    def create_note(self, request, on):
        self._thread(on)
        return Reply(201, self.add_note(self._markdown(request), request.user["id"], on=on))

    def update_note(self, request, on, key):
        note = self._own(request, on, key)
        note["body"] = self._markdown(request)
        return Reply(200, note)

    def delete_note(self, request, on, key):
        self._thread(on).remove(self._own(request, on, key))
        return Reply(204)

    def _thread(self, on):
        if on not in self._threads:
            raise Reply(404, {"message": "404 Not found"})
        return self._threads[on]

    def _own(self, request, on, key):
        note = next((one for one in self._thread(on) if one["id"] == int(key)), None)
        if note is None or note["author"] != request.user:
            raise Reply(403 if note else 404, {"message": "Forbidden" if note else "Not found"})
        return note

    def _word(self, fields, key, words):
        if fields.get(key) not in (None, *words):
            raise Reply(400, {"error": f"{key} does not have a valid value"})
        return fields.get(key)

    def _markdown(self, request, key="body", most=1_000_000):
        """As it is kept. Any line that starts with a slash counts here, even one within code."""
        text = request.body.get(key, "").replace("\r", "").rstrip()
        if not 0 < len(text) <= most:
            raise Reply(400, {"message": f"400 Bad request - {key} is too long, or empty"})
        self.quick_actions += re.findall(r"^/\w+", text, re.MULTILINE)
        return text
