"""The `serve` command: listens until it is interrupted. Importing this needs no extra."""

import contextlib
import socket
from collections.abc import Callable, Sequence

from trainpace.model.errors import TrainpaceError
from trainpace.model.options import Options
from trainpace.report.html import INSTALL_HINT
from trainpace.web.rendering import assets


def serve(
    options: Options,
    host: str,
    port: int,
    names: Sequence[str],
    repo_url: str | None,
    say: Callable[[str], None],
) -> None:
    """Port 0 is any that is free. `names` are further host names to answer to."""
    try:
        import uvicorn

        from trainpace.web.app import is_loopback, make_app
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("fastapi", "starlette", "uvicorn"):
            raise
        raise TrainpaceError(f"the dashboard needs the web extra; {INSTALL_HINT}") from None
    assets()  # without BokehJS, it fails before it listens
    with _listening(host, port) as listener:
        app = make_app(options, repo_url, host, names)
        shown = f"[{host}]" if ":" in host else host
        say(f"The dashboard is at http://{shown}:{listener.getsockname()[1]}/ (Ctrl-C ends it)")
        if not is_loopback(host):
            say("It asks for no password: whoever can reach that port can read the runs and logs.")
        config = uvicorn.Config(
            app, log_level="warning", server_header=False, ws="none", timeout_graceful_shutdown=2
        )
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    if not host.strip():  # to a socket, that would mean every address
        raise TrainpaceError("--host is empty; leave it out to listen on 127.0.0.1")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise TrainpaceError(
            f"cannot listen on {host} port {port}: {cause}; choose another with --host or --port"
        ) from None
