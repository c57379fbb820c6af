"""Puts torch.profiler around some steps of an unchanged script, and saves its table."""

import json
import os
import sys

if not sys.orig_argv[1].endswith("torchrun"):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    FIRST, LAST = 10, 40
    profile, steps = torch.profiler.profile(), []

    def after_step(*_):
        steps.append(None)
        if len(steps) == FIRST:
            profile.start()
        elif len(steps) == LAST:
            profile.stop()
            if os.environ.get("RANK", "0") == "0":
                table = {row.key: row.self_cpu_time_total for row in profile.key_averages()}
                with open(os.environ["TABLE"], "w") as file:  # noqa: PTH123
                    json.dump(table, file)
        elif len(steps) > LAST:
            os._exit(0)

    register_optimizer_step_post_hook(after_step)
