"""Wraps PyTorch's functions so that Dynamo, warnings and `inspect` find them as they were."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, Callable

from .loop import guarded, loop

# A warning's `stacklevel` does not count a frame whose file has both of the last two words.
_HIDDEN_FILE = "<trainpace hook, hidden like importlib._bootstrap>"


@guarded
def _raise_guarded(error: Exception) -> None:
    raise error


class _Link:
    """All that a wrapper knows of us. cloudpickle and dill copy a script's optimizer class with
    its wrapped step, and the copy gets a link that leads nowhere and needs no module of ours."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"aside": None}


class Wrapper:
    """Dynamo meets a wrapper in two ways. While it traces a caller, the wrapper calls straight
    through. After a graph break the wrapper really runs, in a frame that is marked as skipped,
    and our own work is done with Dynamo's frame handler off."""

    def __init__(self, torch: Any) -> None:
        self._frames = torch._C._dynamo.eval_frame  # this is C, and does not import Dynamo
        compiler = getattr(torch, "compiler", None)
        self.is_tracing = (
            getattr(compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
        )
        # Compiled code cannot call us without a graph break, but Dynamo replays an assignment.
        self.note: Any = _Link(receiver=None)
        self._hidden: dict[Any, Any] = {}
        set_handler = self._frames.set_eval_frame

        def aside(work: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
            """Like `guarded`, which is called only for a fault, since every frame costs time."""
            if not loop.is_on:
                return None
            handler = set_handler(None)
            try:
                return work(first, second)
            except Exception as error:
                return _raise_guarded(error)
            finally:
                set_handler(handler)

        self.aside = self.hide(aside)

    def hide(self, function: Any) -> Any:
        """Keep Dynamo from compiling this function's frames, and warnings from counting them."""
        code = function.__code__
        if code not in self._hidden:
            hidden = self._hidden[code] = code.replace(co_filename=_HIDDEN_FILE)
            frames = self._frames
            if hasattr(frames, "set_code_exec_strategy"):
                actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
                frames.set_code_exec_strategy(hidden, frames._FrameExecStrategy(*actions))
            else:
                frames.skip_code(hidden)
        function.__code__ = self._hidden[code]
        return function

    def wrap(
        self,
        owner: Any,
        name: str,
        before: Callable[[Any, Any], Any],
        after: Callable[[Any, Any], None],
        leaves_note: bool = False,
    ) -> None:
        """`before` gets the arguments and keywords, and gives a token. Unless that is None, `after`
        gets it with the result or the exception. With `leaves_note`, a call that was compiled
        leaves its first argument in `note.receiver`."""
        function = getattr(owner, name)
        if getattr(getattr(function, "__code__", None), "co_filename", None) == _HIDDEN_FILE:
            return
        is_tracing, note = self.is_tracing, self.note
        link: Any = _Link(aside=self.aside, before=before, after=after)

        def hook(*arguments: Any, **keywords: Any) -> Any:
            if is_tracing():
                result = function(*arguments, **keywords)
                if leaves_note:
                    note.receiver = arguments[0]
                return result
            token = link.aside(link.before, arguments, keywords) if link.aside else None
            if token is None:
                return function(*arguments, **keywords)
            try:
                result = function(*arguments, **keywords)
            except BaseException as error:
                link.aside(link.after, token, error)
                raise
            link.aside(link.after, token, result)
            return result

        functools.update_wrapper(self.hide(hook), function)
        # Whoever takes PyTorch's own wrapper off a step must not get ours alone.
        vars(hook)["__wrapped__"] = getattr(function, "__wrapped__", function)
        setattr(owner, name, hook)
