"""One use of a command: what its shared flags say, and where its result goes."""

import functools
import inspect
import io
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from trainpace.cli import flags
from trainpace.cli.flags import Flag, FormatName
from trainpace.model.errors import TrainpaceError, did_you_mean

if TYPE_CHECKING:
    from trainpace.model.options import Options
    from trainpace.report.formats import Rendering

T = TypeVar("T")
Command = Callable[..., None]

_FORMAT_BY_ENDING = {
    ".json": "json",
    ".md": "markdown",
    ".csv": "csv",
    ".xml": "junit",
    ".html": "html",
    ".htm": "html",
    ".txt": "terminal",
    ".log": "terminal",
    "": "terminal",
}


def takes(*shared: Flag, junit: bool = False) -> Callable[[Command], Command]:
    """Adds shared flags to a command's own. Its first parameter gets them as an `Invocation`.

    `junit` says whether its result has that format.
    """

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def command(**values: Any) -> None:
            invocation = Invocation(shared, {f.name: values.pop(f.name) for f in shared}, junit)
            with invocation.progress:
                function(invocation, **values)

        keyword = inspect.Parameter.KEYWORD_ONLY
        _, *parameters = inspect.signature(function).parameters.values()
        parameters += [
            inspect.Parameter(flag.name, keyword, default=flag.default, annotation=flag.annotation)
            for flag in shared
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


class Invocation:
    """The values of a command's shared flags.

    It is made before the work starts, so that a slip in --output loses no measurements.
    """

    def __init__(self, shared: Sequence[Flag], values: Mapping[str, Any], junit: bool) -> None:
        from trainpace.report.terminal import TerminalProgress

        self._shared, self._values = shared, values
        self.progress = TerminalProgress()
        output = self.value(flags.OUTPUT)
        self.file: Path | None = None if str(output) == "-" else output
        if self.file:
            check_writable(self.file)
        self.format = "terminal"
        if flags.FORMAT in shared:
            self.format = self.value(flags.FORMAT) or _format_of(self.file)
        if self.format == FormatName.junit and not junit:
            raise typer.BadParameter("this command has no junit format")

    def value(self, flag: Flag) -> Any:
        """Its default, if the command does not take it."""
        value = self._values.get(flag.name, flag.default)
        return value.value if isinstance(value, Enum) else value

    def values(self, *chosen: Flag) -> dict[str, Any]:
        """By name, for the fields of a dataclass. Its defaults hold for flags with no value."""
        return {flag.name: self.value(flag) for flag in chosen if self.value(flag) is not None}

    @property
    def strict(self) -> bool:
        return bool(self.value(flags.STRICT))

    @property
    def options(self) -> "Options":
        from trainpace.model.options import Options

        values = self.values(*(flag for flag in self._shared if flag.sets_option))
        return Options(**values, command_line=command_line(), progress=self.progress)

    def measure(self, workflow: Callable[..., T], **arguments: object) -> T:
        """Calls a workflow with the options: on the cloud cluster if they name one, else here."""
        from trainpace.measure.remote import on_cluster

        time_limit, image = self.value(flags.CLUSTER_TIME), self.value(flags.IMAGE)
        return on_cluster(workflow, self.options, time_limit, image, **arguments)

    def send(self, result: object) -> None:
        """If it cannot be written as asked, it is still shown, and the error comes after."""
        from trainpace.report.formats import render

        self.progress.stop()
        rendering = render(result, self.strict, self.value(flags.VERBOSE))
        try:
            if self.file:
                _write(self.file, rendering.text(self.format))
        finally:
            self._print(rendering, "terminal" if self.file else self.format)
        if folder := self.value(flags.PROFILES):
            from trainpace.report.causes import save_profiles

            if not save_profiles(getattr(rendering.result, "flames", ()), folder):
                self.progress.say("no profile was taken, so none is saved; --explain takes one")

    def _print(self, rendering: "Rendering", format_name: str) -> None:
        from trainpace.report.terminal import show

        try:
            if format_name == "terminal":
                show(rendering.page())
            else:
                if format_name == "html" and isinstance(sys.stdout, io.TextIOWrapper):
                    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # as it declares
                sys.stdout.writelines(rendering.text(format_name))
            sys.stdout.flush()
        except BrokenPipeError:  # `| head` has seen enough, and the exit code is still the verdict
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def command_line() -> str:
    """For a report, so without the tokens and passwords in it."""
    from trainpace.model.secrets import redact_words

    return shlex.join(["trainpace", *redact_words(sys.argv[1:])])


def check_writable(file: Path) -> None:
    folder = file.parent
    if file.is_dir() or not folder.is_dir():
        problem = "it is a folder" if file.is_dir() else f"there is no folder {folder}"
        raise TrainpaceError(f"cannot write {file}: {problem}")
    if not os.access(file if file.exists() else folder, os.W_OK):
        raise TrainpaceError(f"cannot write {file}: permission denied")


def _write(file: Path, text: Iterable[str]) -> None:
    try:
        with file.open("w", encoding="utf-8", errors="replace") as stream:
            stream.writelines(text)
    except OSError as error:
        raise TrainpaceError(f"cannot write {file}: {error.strerror}") from None


def _format_of(file: Path | None) -> str:
    ending = file.suffix.lower() if file else ""
    if ending not in _FORMAT_BY_ENDING:
        raise TrainpaceError(
            f"cannot tell a format from the ending of {file}. "
            f"{did_you_mean(ending, filter(None, _FORMAT_BY_ENDING))} "
            "With --format, any name will do."
        )
    return _FORMAT_BY_ENDING[ending]
