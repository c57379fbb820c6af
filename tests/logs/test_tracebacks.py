# ruff: noqa: E501
"""The cause of a crash is its exception with the reason, whatever surrounds it."""

import traceback

import pytest

from trainpace.execute.outcome import ExitStatus, make_run
from trainpace.logs.landmarks import TAIL_LINES
from trainpace.logs.tracebacks import MAX_CAUSE
from trainpace.model.case import Case

STEPS = "step 1 loss 0.5\nstep 2 loss 0.5\nstep 3 loss 0.5\n"
HEADER = "Traceback (most recent call last):\n"
FRAME = '  File "train.py", line 9, in <module>\n    y = train(x)\n        ^^^^^^^^\n'
START = HEADER + FRAME
LOADING = "RuntimeError: Error(s) in loading state_dict for Net:"
MISSING = 'Missing key(s) in state_dict: "fc.weight".'
TORCHRUN = (
    f"{HEADER}{FRAME * 5}torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
    "=====\ntrain.py FAILED\n-----\nFailures:\n[1]:\n  exitcode  : -15 (pid: 8)\n-----\n"
    "Root Cause (first observed failure):\n[0]:\n  exitcode  : -11 (pid: 7)\n=====\n"
)


def printed(error):
    """As Python prints it."""
    try:
        raise error
    except BaseException as caught:
        return "".join(traceback.format_exception(caught))


def caused(error, cause):
    error.__cause__ = cause
    return error


def labelled(label, text):
    return "".join(label + line for line in text.splitlines(keepends=True))


@pytest.fixture
def ended(watch):
    """The run of a job that printed this, in pieces as a pipe gives them, and then exited."""

    def run(log, code=1):
        size = 4096 if len(log) > 4096 else 13
        trace = watch(log[at : at + size] for at in range(0, len(log), size)).finish()
        return make_run("a", Case("a", ""), trace, ExitStatus(code))

    return run


GROUP = ExceptionGroup("lost", [OSError("shard"), KeyError("k")])
CAUSES = {
    "keys": (f"{START}{LOADING}\n\t{MISSING} \n\tUnexpected key(s): a. \ndone\n", f"{LOADING} {MISSING} Unexpected key(s): a."),
    "new line first": (printed(OSError("\nno shard\nsee the manual")), "OSError: no shard"),
    "line break in source": (HEADER + '  File "a", line 1\n    raise OSError("bad\\nno shard")\nOSError: bad\nno shard\n', "OSError: bad no shard"),
    "reason like a record": (printed(ValueError("bad state:\niter 7: loss=0.9")), "ValueError: bad state: iter 7: loss=0.9"),
    "reason with no letters": (printed(ValueError("shapes:\n  [3, 4]\n  [4, 5]")), "ValueError: shapes: [3, 4] [4, 5]"),
    "no message": (printed(AssertionError()) + "Cleaning up\n", "AssertionError"),
    "odd name": (START + "socket.gaierror: [Errno -2] unknown", "socket.gaierror: [Errno -2] unknown"),
    "chained": (printed(caused(OSError("no:\n  model"), KeyError("a:\nb"))), "OSError: no: model"),
    "group": (printed(GROUP), "ExceptionGroup: lost (2 sub-exceptions) OSError: shard"),
    "caught group": (printed(caused(OSError("outer"), GROUP)), "OSError: outer"),
    "syntax": (printed(SyntaxError("bad", ("a.py", 1, 3, "x y\n"))), "SyntaxError: bad"),
    "sign in source": (HEADER + '  File "a", line 1\n    log("CUDA out of memory")\nNameError: log\n', "NameError: log"),
    "at exit": (printed(OSError("bad:")) + "a.py:3: UserWarning: leak\n  warn(x)\n" + "bye\n" * 30, "OSError: bad:"),
    "output among frames": (f"{START}Epoch: 3\n{FRAME}Saved\nOSError: disk\n", "OSError: disk"),
    "CUDA": (START + "RuntimeError: CUDA error: bad launch\nCUDA kernel errors might be asynchronously reported\n", "CUDA error: bad launch"),
    "Keras": (START + "ValueError: Exception encountered when calling Dense.call().\n\n\x1b[1mBad axis\x1b[0m\n\nArguments received:\n  x\n", "ValueError: Exception encountered when calling Dense.call(). Bad axis"),
    "TensorFlow": (START + "InvalidArgumentError: Graph execution error:\n\nDetected at node x defined at (most recent call last):\n" + FRAME * 9 + "bad labels\n", "InvalidArgumentError: Graph execution error: bad labels"),
    "Paddle": (START + "OSError: \n---\nC++ Traceback (most recent call last):\n---\n0   paddle::run()\n---\nError Message Summary:\n---\nno cuDNN\n", "OSError: no cuDNN"),
    "weights only": (START + "UnpicklingError: Weights only load failed.\n\t(1) Advice\n\tWeightsUnpickler error: no\n", "UnpicklingError: Weights only load failed. WeightsUnpickler error: no"),
    "worker": (f"{START}KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal {START}KeyError: 'x'\n", "KeyError: 'x'"),
    "ranks": (labelled("[rank0]: ", f"{START}{LOADING}\n") + f"[rank1]: busy\n[rank0]: \t{MISSING}\n{TORCHRUN}", f"{LOADING} {MISSING}"),
    "a rank trains on": (labelled("[rank1]: ", f"{START}OSError: disk\n") + f"step 4 loss 0.5\n{TORCHRUN}", "OSError: disk"),
    "a silent rank": (TORCHRUN, "ChildFailedError: exitcode : -11 (pid: 7)"),
    "a list of errors": (printed(ValueError("rows:" + "\nKeyError: a" * 2100)), "ValueError: rows: KeyError: a"),
}  # fmt: skip


@pytest.mark.parametrize(("log", "cause"), CAUSES.values(), ids=CAUSES)
def test_the_cause_is_the_exception_with_its_reason(read, ended, log, cause):
    saved, run = read(STEPS + log), ended(STEPS + log)
    assert (saved.crash.cause, run.cause) == (cause, f"exit code 1: {cause}")
    assert saved.tail == run.tail
    assert len(run.tail) <= TAIL_LINES
    assert any(cause.partition(":")[0] in line for line in run.tail)


@pytest.mark.parametrize("ending", ["", "\n", "\nbye" * 40])
@pytest.mark.parametrize("size", [20_000, 100_000, 5_000_000])
def test_a_long_error_is_shortened(read, ended, size, ending):
    error = "ValueError: bad batch " + "x" * size
    log = STEPS + START + error + ending
    saved, run = read(log), ended(log)
    assert saved.crash.cause == error[: MAX_CAUSE - 1] + "…"
    assert run.cause == f"exit code 1: {saved.crash.cause}"
    assert error[:399] + "…" in saved.tail
    assert saved.tail == run.tail


def test_a_record_that_follows_an_unfinished_message_is_still_one(read):
    trace = read(f"{STEPS}{START}OSError: will try again:\nstep 4 loss 0.5\n")
    assert (len(trace.steps), trace.crash) == (4, None)


@pytest.mark.parametrize(
    ("log", "code", "cause"),
    [
        ("", 1, "exit code 1, with no output"),
        ("\n \n", -11, "killed by SIGSEGV, with no output"),
        ("loading\n", -11, "killed by SIGSEGV"),
        ('::trainpace:: {"step": 1, "loss": 1}\n', 1, "exit code 1"),
        ("no data\n" + START, 1, "exit code 1: no data"),
        (FRAME * 9 + '  File "a.py", line 1\n', 1, "exit code 1"),
        ("a.c:1: bad type\n   int x = y;\n           ^\n", 2, "exit code 2: a.c:1: bad type"),
        ("no data\na.py:3: UserWarning: old\n  warn(x)\n", 2, "exit code 2: no data"),
        ("hi\nbad config:\n  lr < 0\n  no data", 1, "exit code 1: bad config: lr < 0 no data"),
        ("no " + "x" * 20_000, 1, "exit code 1: no " + "x" * (MAX_CAUSE - 4) + "…"),
        (f"{STEPS}{START}OSError: disk\nstep 4 loss 0.5\n", 1, "exit code 1: OSError: disk"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_exit_that_no_crash_explains(ended, log, code, cause):
    assert ended(log, code).cause == cause


@pytest.mark.parametrize("secret", ["AKIA" + "Q7" * 8, "xoxb-" + "Q7" * 15, "npm_" + "Q7" * 18])
@pytest.mark.parametrize("before", [START + "OSError: ", ""])
def test_shortening_leaves_no_part_of_a_secret(ended, secret, before):
    for place in (MAX_CAUSE - 24, 376):
        run = ended(f"{before}{'x' * place} {secret} {'y' * 20_000}\n")
        assert "Q7" not in f"{run.cause} {run.tail}"
        assert "x ***" in run.tail[-1]


def test_joining_lines_does_not_hide_a_key_from_redaction(ended):
    run = ended(printed(OSError("bad key:\n" + "aB3+" * 16)))
    assert run.cause == "exit code 1: OSError: bad key: ***"
