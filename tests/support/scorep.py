"""Runs `python -m scorep` as Score-P's own tests do, and reads the trace with `otf2-print`."""

import re
import subprocess
import textwrap
from collections import Counter

import pytest

from .harness import PYTHON, environment
from .tiers import needs


class Scorep:
    def __init__(self, compat, folder):
        self.folder, self.experiment = folder, folder / "experiment"
        self.env = {
            "PYTHONPATH": str(compat / "python"),
            "SCOREP_ENABLE_TRACING": "true",
            "SCOREP_ENABLE_PROFILING": "false",
            "SCOREP_EXPERIMENT_DIRECTORY": str(self.experiment),
            "SCOREP_TOTAL_MEMORY": "3G",
            "SCOREP_PROFILING_MAX_CALLPATH_DEPTH": "98",
        }

    def write(self, name, source):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source).lstrip("\n"))
        return name

    def call(self, *command, status=0, **env):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=environment(**self.env | env),
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def launch(self, *words, python=PYTHON, **options):
        return self.call(python, "-m", "scorep", *words, **options)

    def trace(self, source, *words, stdout="", stderr="", **options):
        done = self.launch(*words, self.write("script.py", source), **options)
        assert (done.stdout, done.stderr) == (stdout, stderr), done.stdout + done.stderr
        return Printed(self.experiment / "traces.otf2")


class Printed:
    """An archive's events, which must nest."""

    def __init__(self, anchor):
        self.anchor, self.text = anchor, self.print(anchor)
        self.events = [
            line.split(None, 3) for line in self.text.splitlines() if re.match(r"[A-Z0-9_]+ +\d", line)
        ]
        self.visits, self.paths, stacks = Counter(), [], {}
        for kind, location, _, *rest in self.events:
            stack, region = stacks.setdefault(location, []), re.match(r'Region: "(.*)" <', "".join(rest))
            if kind == "ENTER":
                stack.append(region[1])
                self.visits[region[1]] += 1
            self.paths.append((kind, tuple(stack), "".join(rest)))
            if kind == "LEAVE":
                assert stack.pop() == region[1]
        assert not any(stacks.values())

    @staticmethod
    def print(*words):
        needs("otf2-print")
        done = subprocess.run(["otf2-print", "-Werror", *words], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def of(self, kind):
        """The enclosing regions and the text of each event of a kind."""
        return [(stack, text) for each, stack, text in self.paths if each == kind]

    def definition(self, region):
        (line,) = [
            it
            for it in self.print("-G", self.anchor).splitlines()
            if re.match(f'REGION .* Name: "{region}"', it)
        ]
        return line


@pytest.fixture
def scorep(compat, tmp_path):
    return Scorep(compat, tmp_path)
