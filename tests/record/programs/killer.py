"""killer.py PROGRAM FOLDER KILLS [full]: kills recordings of killed.c at random moments, and checks each run.

Prints how many kills came after the first event, and how many runs lacked events.
"""

import array
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

program, folder, kills, is_full = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:] == ["full"]
lanescope, chance, run, counts = os.environ["LANESCOPE"], random.Random(1), folder / "run", Path("counts")
with_events = with_losses = 0
for kill in range(kills):
    counts.write_bytes(bytes(8 * 4096))
    command = [lanescope, "record", "-qo", run, program, counts]
    job = subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE)
    # One in four comes as the launcher and the agent start.
    while kill % 4 and not any(counts.read_bytes()[8:16]):
        time.sleep(0.001)
    time.sleep(chance.uniform(0, 0.12 if kill % 4 else 0.012))
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()

    finished = array.array("Q", counts.read_bytes())
    acknowledged = {str(slot): count for slot, count in enumerate(finished) if slot and count}
    done = subprocess.run([lanescope, "report", "--json", run], capture_output=True, text=True)
    if done.returncode:
        # Only a launcher that had not yet made its run leaves none.
        assert not finished[0] and not list(run.glob("*.lane")), (kill, done.stderr)
    else:
        report = json.loads(done.stdout)
        kept = {marker["name"]: marker["count"] for marker in report["markers"]}
        missing = sum(max(0, count - kept.get(name, 0)) for name, count in acknowledged.items())
        assert all(count <= acknowledged.get(name, 0) + 1 for name, count in kept.items()), (kill, kept)
        assert not missing or (is_full and report["losses"]), (kill, missing, report["losses"])
        with_events, with_losses = with_events + bool(acknowledged), with_losses + bool(missing)
    pools = [*Path("/dev/shm").glob("*.pool"), *Path(tempfile.gettempdir()).glob("*.pool")]
    assert not pools, (kill, pools)
    shutil.rmtree(run, ignore_errors=True)
print(with_events, with_losses)
