"""Reads the table `edges` in terms of the calls and ops that a test's program made."""


def call_at(time):
    """Returns SQL for the name of the innermost API call at a time of the edge `e`."""
    return (
        "(SELECT name FROM spans s WHERE s.process = e.process AND s.kind = 'api' "
        f"AND e.{time} BETWEEN s.start_ns AND s.end_ns ORDER BY s.depth DESC LIMIT 1)"
    )


def waits_by_op(run):
    """Returns each edge's kind, the last op that it waits for, and the first op that it holds up.

    Ops go by their names. A device stands for the last op of all, and a thread holds up `None`.
    """
    ops = run.objects("SELECT name, device, stream, launch_ns FROM device_ops ORDER BY launch_ns, start_ns")
    found = []
    for edge in run.objects("SELECT * FROM edges WHERE kind IN ('stream', 'sync') ORDER BY to_ns"):
        awaited = [
            op["name"]
            for op in ops
            if op["launch_ns"] <= edge["from_ns"]
            and edge["from_device"] in (None, op["device"])
            and edge["from_stream"] in (None, op["stream"])
        ]
        held = [
            op["name"]
            for op in ops
            if op["launch_ns"] >= edge["to_ns"]
            and (edge["to_device"], edge["to_stream"]) == (op["device"], op["stream"])
        ]
        found.append((edge["kind"], awaited[-1] if awaited else None, held[0] if held else None))
    return found
