"""A wait that another thread or process ended is also a row of `edges`."""

from support.harness import PYTHON

PROGRAM = """
import os, threading, time

def post():
    print(threading.get_native_id(), flush=True)
    time.sleep(0.5)
    ready.set()

if (child := os.fork()) == 0:
    time.sleep(0.5)
    os._exit(0)
print(child, flush=True)
os.waitpid(child, 0)
ready = threading.Event()
threading.Thread(target=post).start()
ready.wait()
"""


def test_a_childs_end_and_a_threads_post_are_hand_offs(record):
    run = record(PYTHON, "-c", PROGRAM)
    child, poster = map(int, run.stdout.split())
    parent = run.value("SELECT pid FROM processes WHERE process = 0")
    hand_offs = run.rows(
        "SELECT p.pid, from_tid, to_tid FROM edges e JOIN processes p ON p.process = from_process "
        "JOIN waits w ON (w.process, w.tid, w.end_ns) = (e.process, to_tid, to_ns) "
        "WHERE e.kind = 'hand-off' AND w.kind != 'gil'"
    )
    assert {(child, child, parent), (parent, poster, parent)} <= set(hand_offs)
    assert len(hand_offs) == run.value("SELECT count(*) FROM edges")
