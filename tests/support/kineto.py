"""Writes small traces in the PyTorch profiler's format. Times are in microseconds."""

import itertools
import json

from .harness import Run


class Trace:
    def __init__(self, rank=None, pid=7):
        self.events, self.rank, self.pid, self.correlations = [], rank, pid, itertools.count(1)

    def span(self, category, name, start, end, tid=None, **args):
        track = {"pid": self.pid, "tid": tid or self.pid}
        self.events.append(
            dict(ph="X", cat=category, name=name, **track, ts=start, dur=end - start, args=args)
        )
        return self

    def function(self, name, start, end, place="train.py(10)", tid=None):
        return self.span("python_function", f"{place}: {name}", start, end, tid)

    def marker(self, name, start, end, tid=None):
        return self.span("user_annotation", name, start, end, tid)

    def call(self, name, start, end, tid=None):
        return self.span("cuda_runtime", name, start, end, tid)

    def kernel(self, start, end, launch=None, name="gemm", device=0, stream=7, tid=None, **args):
        """`launch` is when its call of 4 µs began: by default just before, and with False there is none."""
        args.update(device=device, stream=stream, correlation=next(self.correlations))
        if launch is not False:
            launch = start - 5 if launch is None else launch
            self.span(
                "cuda_runtime", "cudaLaunchKernel", launch, launch + 4, tid, correlation=args["correlation"]
            )
        self.events.append(
            dict(
                ph="X", cat="kernel", name=name, pid=device, tid=stream, ts=start, dur=end - start, args=args
            )
        )
        return self

    def write(self, path):
        rank = {} if self.rank is None else {"distributedInfo": {"rank": self.rank}}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({**rank, "traceEvents": self.events}))
        return Run(path)
