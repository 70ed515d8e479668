"""Each way to install gives a `lanescope` that runs the demo, far from the checkout. They install HEAD."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import ROOT, SHELL_WITH_OWN_MOUNTS

pytestmark = pytest.mark.timeout(1200)
# The installs share one build of the dependencies.
BUILD = ROOT / "target/packaging"
AGENT_BUILD = Path(os.environ.get("LANESCOPE_AGENT_BUILD", BUILD / "agent-build"))
ENVIRONMENT = {
    **os.environ,
    "CARGO_TARGET_DIR": str(BUILD),
    "LANESCOPE_AGENT_BUILD": str(AGENT_BUILD),
    "PYTHONPATH": "",
    "LANESCOPE": "",
    # To optimise the binary twice more would take minutes. The agent is built as it always is.
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
}
# A recording salvages every abandoned pool that it sees, and the tests that run beside these look at theirs.
WITH_OWN_POOLS = [*SHELL_WITH_OWN_MOUNTS, 'mount -t tmpfs none /dev/shm && "$@"', "sh"]


@pytest.fixture(scope="module", autouse=True)
def forget_our_crates():
    """Cargo takes a git checkout for unchanging, and would reuse what it built of an earlier commit."""
    for fingerprint in {
        it for folder in (BUILD, AGENT_BUILD) for it in folder.glob("**/.fingerprint/lanescope-*")
    }:
        shutil.rmtree(fingerprint)


def run(*command, cwd, **variables):
    env = {**ENVIRONMENT, "TMPDIR": str(cwd), **variables}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_runs_demo(prefix):
    command = [*WITH_OWN_POOLS, prefix / "bin/lanescope"]
    summary = run(*command, "demo", cwd=prefix)
    assert "train step" in run(*command, "report", summary.split()[-1], cwd=prefix)


def pip_install(source, prefix, **variables):
    run(sys.executable, "-m", "venv", prefix, cwd=prefix)
    run(prefix / "bin/pip", "install", source, cwd=prefix, **variables)
    assert_runs_demo(prefix)
    lanescope = prefix / "bin/lanescope"
    run(
        *WITH_OWN_POOLS,
        lanescope,
        "record",
        "-o",
        "run",
        prefix / "bin/python",
        "-c",
        "import lanescope; lanescope.mark('here')",
        cwd=prefix,
    )
    assert (
        run(lanescope, "query", "run", "SELECT name FROM spans WHERE kind = 'marker'", cwd=prefix)
        == "name\nhere\n"
    )
    assert list(prefix.glob("lib/*/site-packages/lanescope/py.typed"))


def test_cargo_install_from_git(tmp_path):
    run("cargo", "install", "--git", ROOT.as_uri(), "--root", tmp_path, cwd=tmp_path)
    assert_runs_demo(tmp_path)


def test_pip_install_from_git(tmp_path):
    # The other two tests build the agent, from a git checkout and under maturin. This one may reuse it.
    built = next(AGENT_BUILD.glob("*/agent/liblanescope_agent.so"), None)
    variables = {"LANESCOPE_AGENT_PREBUILT": str(built)} if built else {}
    pip_install(f"git+{ROOT.as_uri()}", tmp_path, **variables)


def test_pip_install_of_a_wheel(tmp_path):
    maturin = Path(sys.executable).with_name("maturin")
    run(
        maturin, "build", "--release", "--manifest-path", ROOT / "Cargo.toml", "--out", tmp_path, cwd=tmp_path
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert "-py3-none-manylinux" in wheel.name
    pip_install(wheel, tmp_path)
