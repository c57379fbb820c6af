"""--cluster FILE: a command's work, done on a cloud cluster that exists for it alone."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from trainpace.cloud import require_extra
from trainpace.model.errors import TrainpaceError
from trainpace.model.options import Options
from trainpace.suite.project import Project

if TYPE_CHECKING:
    from trainpace.measure.plan import Plan

T = TypeVar("T")


def on_cluster(
    function: Callable[..., T],
    options: Options,
    time_limit: float | None = None,
    image: str | None = None,
    **arguments: object,
) -> T:
    """`function(options=options, **arguments)`, on `options.cluster`; without one, here."""
    check_cluster_flags(options, time_limit, image)
    if options.cluster is None:
        return function(options=options, **arguments)
    from trainpace.cloud.payload import RemoteCall
    from trainpace.cloud.remote_run import run_on_cluster

    plan = _plan_of(inspect.unwrap(function), options, arguments)
    call = RemoteCall(function, arguments, options, plan.project, plan.suite, plan.commits)
    return run_on_cluster(call, time_limit, image)


def check_cluster_flags(options: Options, time_limit: float | None, image: str | None) -> None:
    """Raises for what is wrong with the flags or the cluster's file, whatever is to run there."""
    if options.cluster is None:
        if time_limit or image:
            raise TrainpaceError("--cluster-time and --image need --cluster FILE")
        return
    require_extra(launching=True)
    from trainpace.cloud.remote_run import checked_request

    checked_request(options, time_limit)
    if Project.find(options).tasks:
        raise TrainpaceError("Paddle CE tasks run on this machine only; leave out --cluster")


def _plan_of(function: object, options: Options, arguments: Mapping[str, Any]) -> "Plan":
    """The plan that the head will make again. Making it here finds mistakes while they are free."""
    from trainpace.measure import compare, plan, revisions, run  # which comparing logs does without

    project = Project.find(options)
    if function is revisions.compare_revisions:
        return plan.plan_comparison(arguments.get("base"), arguments.get("head"), options)
    if function is compare.compare_commands:
        return plan.plan_commands(arguments["commands"], options)
    if function is compare.compare_by:
        return plan.plan_axis(arguments["axis"], options)
    if function is run.run_suite:
        return plan.plan_run(project, options, arguments.get("rounds", 1))
    if function is run.scale_suite:
        return plan.plan_scale(project, options, arguments.get("rounds", run.SCALE_ROUNDS))
    raise TrainpaceError("this command launches nothing; leave out --cluster")
