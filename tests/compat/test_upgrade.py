"""A folder that `lanescope compat` filled before the binary was upgraded."""

import subprocess

import pytest
from support.harness import PYTHON, environment, lanescope
from support.rocprof_sys import PROGRAMS
from support.scorep import Scorep

LIBRARY = "lib/librocprof-sys-user.so.1"
PACKAGES = ["python/rocprofsys/_agent.py", "python/scorep/_script.py"]
OLD_PYTHON = "raise SystemExit('an old copy')\n"
WARNING = "are from another version of lanescope"


@pytest.fixture
def outdated(tmp_path):
    folder = tmp_path / "compat"
    lanescope("compat", folder)
    (folder / LIBRARY).write_text("an old copy")
    for name in PACKAGES:
        (folder / name).write_text(OLD_PYTHON)
    return folder


def inodes(folder):
    return {path: path.lstat().st_ino for path in folder.rglob("*")}


def test_record_refreshes_a_library_on_the_search_path(record, outdated, rocprofsys_api):
    # The program's own RUNPATH, which names a good copy, ranks below this variable.
    run = record(rocprofsys_api, env={"LD_LIBRARY_PATH": str(outdated / "lib")})
    assert (run.calls("outer"), run.calls("inner"), run.stderr) == (1, 3, "")


@pytest.mark.parametrize("rpath", ["{folder}/lib", "$ORIGIN/{relative}/lib"])
def test_record_refreshes_a_library_that_the_program_names(record, outdated, compat, tmp_path, rpath):
    rpath = rpath.format(folder=outdated, relative=outdated.name)
    flags = [f"-I{compat}/include", f"-L{compat}/lib", f"-Wl,-rpath,/nowhere:{rpath}", "-lrocprof-sys-user"]
    app = tmp_path / "app"
    subprocess.run(["cc", PROGRAMS / "rocprofsys_api.c", "-pthread", *flags, "-o", app], check=True)
    run = record(app)
    assert (run.calls("outer"), run.calls("inner"), run.stderr) == (1, 3, "")


def test_record_refreshes_a_package_on_the_search_path(record, outdated):
    script = "from rocprofsys import user\nwith user.region('step'): pass"
    run = record(PYTHON, "-c", script, env={"PYTHONPATH": str(outdated / "python")})
    assert (run.calls("step"), run.stderr) == (1, "")


def test_scorep_refreshes_its_own_package(outdated, tmp_path):
    script = "import scorep.user\nwith scorep.user.region('step'): pass"
    assert Scorep(outdated, tmp_path).trace(script).visits["user:step"] == 1


def test_a_stand_in_refreshes_the_folder_of_its_link_and_only_what_differs(outdated, compat):
    before = inodes(outdated)
    subprocess.run([outdated / "bin/ze_tracer", "true"], env=environment(), check=True)
    replaced = {path for path, inode in inodes(outdated).items() if inode != before[path]}
    assert replaced == {outdated / name for name in [LIBRARY, *PACKAGES]}
    for name in [LIBRARY, *PACKAGES]:
        ours, fresh = outdated / name, compat / name
        assert (ours.read_bytes(), ours.stat().st_mode) == (fresh.read_bytes(), fresh.stat().st_mode)


def test_the_folder_of_another_binary_is_left_alone_with_a_warning(record, outdated, tmp_path):
    other = tmp_path / "lanescope"
    other.write_text("another version")
    for link in [*outdated.glob("bin/*"), *outdated.glob("libexec/*")]:
        link.unlink()
        link.symlink_to(other)
    env = {"PYTHONPATH": str(outdated / "python"), "LD_LIBRARY_PATH": str(outdated / "lib")}
    stderr = record("true", env=env).stderr
    assert stderr.count(WARNING) == 1 and f"lanescope compat {outdated}" in stderr
    assert (outdated / LIBRARY).read_text() == "an old copy"

    lanescope("compat", outdated)
    assert record("true", env=env).stderr == ""
