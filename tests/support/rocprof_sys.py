"""Runs the rocprof-sys stand-ins."""

import subprocess

import pytest

from .harness import TESTS, environment

PROGRAMS = TESTS / "compat/programs"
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


@pytest.fixture
def rocprof_sys(compat, tmp_path):
    return RocprofSys(compat, tmp_path)


@pytest.fixture(scope="session")
def rocprofsys_api(build, compat):
    flags = ["-g", f"-I{compat}/include", f"-L{compat}/lib", f"-Wl,-rpath,{compat}/lib"]
    return build(PROGRAMS / "rocprofsys_api.c", *flags, name="app", libraries=["-lrocprof-sys-user"])
