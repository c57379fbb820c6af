"""Jobs of several ranks."""

import json
import sqlite3

# Each rank brings its number plus one, so the loss shows that all of them took part.
GLOO = """
import os, torch, torch.distributed as dist
from trainpace import probe
dist.init_process_group("gloo")
optimizer = os.environ.get("UPDATES") and torch.optim.SGD([torch.zeros(1, requires_grad=True)])
for step in range(8):
    optimizer and optimizer.step()
    if os.environ.get("FAILS") == str(dist.get_rank()) and step == 4:
        raise ValueError("bad shape")
    total = torch.tensor(dist.get_rank() + 1.0)
    dist.all_reduce(total)
    probe.step(loss=total, samples=4)
dist.destroy_process_group()
"""

# Says that it has begun, in a file that the test can see, and trains on with a worker beside it.
ENDLESS = """
import itertools, os, subprocess, time
subprocess.Popen(["sleep", "6001"], start_new_session=True)
mark = os.path.join(os.environ["MARKS"], os.environ["RANK"])
again = os.path.exists(mark)
open(mark, "w").close()
for step in range(1, 9) if again else itertools.count(1):
    time.sleep(0.05)
    print("step", step, "loss 0.5 step_time 0.1")
"""


def stored(project):
    """Each stored run's case, status and details, oldest first."""
    with sqlite3.connect(project / ".trainpace/trainpace.db") as database:
        rows = database.execute("select case_name, status, details from runs order by id")
        return [(case, status, json.loads(details)) for case, status, details in rows]
