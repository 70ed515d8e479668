"""What Level Zero's lists, queues and threads wait for, on the simulator."""

from support.edges import waits_by_op
from support.level_zero import PROGRAMS


def test_events_and_fences_tie_kernels_together(record, build, simulator):
    program = build(PROGRAMS / "ze_ordering.c", libraries=["-lze_loader"])
    run = record(program, env=simulator.environment())
    assert waits_by_op(run) == [
        ("stream", "produce", "consume"),
        ("stream", "unrelated", "finish"),
        ("sync", "finish", None),
        ("stream", "write", "read"),
        ("sync", "read", None),
        ("sync", "write", None),
    ]
