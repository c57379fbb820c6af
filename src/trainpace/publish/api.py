"""Requests to a REST API: repeated within a bound, and sent to one host only."""

import contextlib
import functools
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Self, TypeVar

import httpx
from pydantic import TypeAdapter

from trainpace.model.errors import TrainpaceError
from trainpace.model.units import format_duration
from trainpace.report.page import one_line

T = TypeVar("T")
U = TypeVar("U")

_MAX_TRIES = 5  # for rate limits, and as many again for other trouble
_MAX_PAGES = 100
_MAX_BYTES = 128 << 20  # a page of GitLab's longest notes
_MAX_REDIRECTS = 5
_RATE_LIMIT_SECONDS = 60.0  # GitHub asks for a minute, and then ever longer, if it names no time
_LOOKS_AFTER_SILENCE = (1, 2, 4, 8)  # seconds before each look for what an unanswered POST made
_RATE_LIMIT_WORDS = re.compile(r"rate limit|abuse detection|submitted too quickly", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,12}(\.\d+)?")
_certificates = functools.cache(httpx.create_ssl_context)  # slow to load


@dataclass(frozen=True)
class RetryPolicy:
    """How long to keep trying, and how to wait and to say so."""

    timeout: float = 20.0  # for one request; GitHub gives up on its side after 10 s
    max_wait: float = 300.0  # for all pauses and failed requests together
    sleep: Callable[[float], None] = time.sleep
    say: Callable[[str], None] = lambda text: print(f"trainpace: {text}", file=sys.stderr)


class RefusedError(TrainpaceError):
    """The request had no effect, and would have none if it were repeated."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class RetryableError(TrainpaceError):
    """The request failed, but may have taken effect."""

    def __init__(self, message: str, answered: bool, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.answered, self.retry_after = answered, retry_after

    def delay(self, failures: int) -> float:
        """Exponential backoff, unless the server asks for longer."""
        return max(2.0 ** (failures - 1), self.retry_after or 0)


class _RateLimitError(RetryableError):
    """The request had no effect, and may be repeated later."""

    def delay(self, failures: int) -> float:
        if self.retry_after is None:
            return _RATE_LIMIT_SECONDS * 2.0 ** (failures - 1)
        return self.retry_after


class Api:
    """A connection to GitHub's or GitLab's API. `shape` is the type that an answer must have."""

    def __init__(
        self, service: str, root: str, headers: Mapping[str, str], policy: RetryPolicy
    ) -> None:
        self.service, self.root, self.policy = service, _parse_root(root), policy
        self._waited = 0.0
        self._client = httpx.Client(
            headers={"User-Agent": "trainpace", **headers},
            timeout=policy.timeout,
            verify=_certificates(),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def call(self, method: str, path: str, shape: type[T], body: object = None) -> T:
        """A request that does no harm when it arrives twice."""
        return self._retry(lambda: self._request(method, self.root.join(path), body)).read(shape)

    def pages(
        self, path: str, shape: type[T], query: Mapping[str, str], first: int | None = None
    ) -> Iterator[T]:
        """Every item of a list, or those of its `first` pages."""
        url = self.root.join(path).copy_with(params={**query, "per_page": "100"})
        for _ in range(first or _MAX_PAGES):
            response = self._retry(functools.partial(self._request, "GET", url, None))
            yield from response.read(list[shape])  # type: ignore[valid-type]
            if response.next_page is None:
                return
            # Behind a proxy, a link can name any host. Its query is all that is needed.
            url = url.copy_with(query=response.next_page.query)
        if first is None:
            raise TrainpaceError(f"{self.service} lists over {_MAX_PAGES} pages for {path}")

    def create(
        self,
        path: str,
        shape: type[T],
        body: object,
        find: Callable[[], list[U]],
        convert: Callable[[T], U],
    ) -> U:
        """A POST that may have arrived is sent again only after `find` has not seen its result.

        `convert` makes of the answer what `find` gives.
        """
        url = self.root.join(path)
        return self._retry(lambda: convert(self._request("POST", url, body).read(shape)), find)

    def _retry(self, request: Callable[[], T], find: Callable[[], list[T]] | None = None) -> T:
        failures: Counter[type] = Counter()
        while True:
            try:
                return request()
            except RetryableError as error:
                failures[type(error)] += 1
                tries = failures[type(error)]
                if find and not isinstance(error, _RateLimitError):
                    # A server that did not answer may still be at work, so it gets longer.
                    for pause in (2 ** (tries - 1), 2) if error.answered else _LOOKS_AFTER_SILENCE:
                        self._wait(pause, error)
                        if created := find():
                            return created[0]
                elif tries < _MAX_TRIES:
                    self._wait(error.delay(tries), error)
                if tries == _MAX_TRIES:
                    raise TrainpaceError(f"{error}; gave up after {tries} tries") from None

    def _wait(self, seconds: float, cause: RetryableError) -> None:
        if self._waited + seconds > self.policy.max_wait:
            raise TrainpaceError(
                f"{cause}; waiting {format_duration(seconds)} more would pass --max-wait "
                f"({format_duration(self.policy.max_wait)})"
            )
        self._waited += seconds
        self.policy.say(f"{cause}; waiting {format_duration(seconds)}")
        self.policy.sleep(seconds)

    def _request(self, method: str, url: httpx.URL, body: object) -> "Response":
        """One try. A request that was redirected had no effect, so it keeps its method."""
        response = self._send(method, url, body)
        for _ in range(_MAX_REDIRECTS):
            if response.location is None:
                break
            if _origin(response.location) != _origin(self.root):
                raise TrainpaceError(
                    f"{response.request} was redirected to {_origin(response.location)}, and the "
                    f"token is sent only to {_origin(self.root)}; check --api-url"
                )
            response = self._send(method, response.location, body)
        response.raise_for_trouble()
        return response

    def _send(self, method: str, url: httpx.URL, body: object) -> "Response":
        request = f"{method} {url.raw_path.decode().partition('?')[0]}"
        started, data = time.monotonic(), bytearray()
        try:
            with self._client.stream(method, url, json=body) as response:
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > _MAX_BYTES:
                        raise TrainpaceError(f"{self.service}'s answer to {request} never ends")
                    # httpx's own time-out starts afresh with each byte.
                    if time.monotonic() - started > 2 * self.policy.timeout:
                        raise httpx.ReadTimeout("timed out")
        except httpx.HTTPError as error:
            self._waited += time.monotonic() - started
            cause = "it timed out" if isinstance(error, httpx.TimeoutException) else error
            message = f"no answer from {_origin(url)} to {request}: {cause}"
            raise RetryableError(message, answered=False) from None
        if response.is_error:
            self._waited += time.monotonic() - started
        return Response(self.service, request, response, bytes(data))


@dataclass(frozen=True)
class Response:
    """An API's answer, and what it means: a result, a refusal, a rate limit, or doubt."""

    service: str
    request: str  # its method and path
    head: httpx.Response
    data: bytes

    @property
    def location(self) -> httpx.URL | None:
        is_moved = self.head.status_code in (301, 302, 307, 308)
        return self._link(self.head.headers.get("location") if is_moved else None)

    @property
    def next_page(self) -> httpx.URL | None:
        return self._link(self.head.links.get("next", {}).get("url"))

    def read(self, shape: type[T]) -> T:
        try:
            return TypeAdapter(shape).validate_python(json.loads(self.data or "null"))
        except (ValueError, RecursionError):
            raise TrainpaceError(
                f"the answer to {self.request} is not one that {self.service}'s API gives; "
                "check --api-url"
            ) from None

    def raise_for_trouble(self) -> None:
        status = self.head.status_code
        if status < 300:
            return
        reason, wait = self._reason(), self._retry_after()
        message = f"{self.service} answered {status} to {self.request}: {reason}"
        if status in (403, 429) and wait is None:
            wait = self._until_reset()
        is_limit = wait is not None or status == 429 or _RATE_LIMIT_WORDS.search(reason)
        if status in (403, 422, 429) and is_limit:
            raise _RateLimitError(message, answered=True, retry_after=wait)
        if status >= 500 or status == 408:
            # A gateway's time-out says as little of the outcome as our own does.
            raise RetryableError(message, answered=status != 504, retry_after=wait)
        hint = "; the token is wrong or has expired" if status == 401 else ""
        raise RefusedError(message + hint, status)

    def _link(self, text: str | None) -> httpx.URL | None:
        try:
            return self.head.url.join(text) if text else None
        except httpx.InvalidURL:
            raise TrainpaceError(f"the answer to {self.request} has a broken link") from None

    def _reason(self) -> str:
        parts = []
        with contextlib.suppress(ValueError, RecursionError, AttributeError):
            body = json.loads(self.data)
            parts = [body.get(key) for key in ("message", "errors", "error", "error_description")]
        return one_line(" ".join(map(str, filter(None, parts))))[:1000] or self.head.reason_phrase

    def _retry_after(self) -> float | None:
        text = self.head.headers.get("retry-after", "").strip()
        if _NUMBER.fullmatch(text):
            return float(text)
        with contextlib.suppress(ValueError, OverflowError):
            return max(parsedate_to_datetime(text).timestamp() - self._server_time(), 0)
        return None

    def _until_reset(self) -> float | None:
        """Seconds until a quota that is used up is renewed, by GitHub's or GitLab's headers."""
        for prefix in ("x-ratelimit", "ratelimit"):
            reset = self.head.headers.get(f"{prefix}-reset", "")
            if self.head.headers.get(f"{prefix}-remaining") == "0" and _NUMBER.fullmatch(reset):
                return max(float(reset) - self._server_time(), 0) + 1
        return None

    def _server_time(self) -> float:
        """The server tells times by its own clock, which may differ from this machine's."""
        with contextlib.suppress(ValueError, OverflowError):
            return parsedate_to_datetime(self.head.headers.get("date", "")).timestamp()
        return time.time()


@contextlib.contextmanager
def ignoring_refusal(*statuses: int) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.status not in statuses:
            raise


def _parse_root(text: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text.rstrip("/") + "/")
        if url.scheme in ("http", "https") and url.host and not (url.userinfo or url.query):
            return url
    raise TrainpaceError(f"'{text}' is not an API's address; write it like https://HOST/PATH")


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"
