"""Runs the rocprof-sys stand-ins."""

import subprocess

from harness import environment

PLAIN_NAMES = {"OUTPUT_PATH": "out", "USE_PID": "OFF", "TIME_OUTPUT": "OFF", "CONFIG_FILE": ""}


class RocprofSys:
    """Its files go to `out` under their plain names. A setting has no prefix, and None unsets it."""

    def __init__(self, compat, folder):
        self.compat, self.folder, self.out = compat, folder, folder / "out"

    def __call__(self, tool, *arguments, before=(), status=0, env=None, **settings):
        given = {f"ROCPROFSYS_{name}": it for name, it in (PLAIN_NAMES | settings).items() if it is not None}
        program = [self.compat / f"bin/rocprof-sys-{tool}"] if tool else []
        done = subprocess.run(
            [*map(str, [*before, *program, *arguments])],
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=environment(**given, **(env or {})),
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def files(self):
        return sorted(str(path.relative_to(self.out)) for path in self.out.rglob("*") if path.is_file())
