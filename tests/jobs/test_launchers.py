"""Many launchers and one run. Slurm's variables stand in for srun."""

import subprocess

import pytest
from support.harness import LANESCOPE, PYTHON, Job, Run, environment, lanescope, wait_until

RANKS = "SELECT rank FROM processes WHERE rank IS NOT NULL ORDER BY 1"
SPAWN = """
import os, subprocess, sys
for rank in sys.argv[1:]:
    os.environ.update(RANK=rank, WORLD_SIZE="6")
    subprocess.run([sys.executable, "-c", "print('ran')"])
"""


def start(path, variables, *options, code="pass"):
    command = [LANESCOPE, "record", "-o", path, *options, PYTHON, "-c", code]
    return subprocess.Popen(
        command, env=environment(**variables), stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def srun(path, ranks, size, *options, job="7", code="pass"):
    shared = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(size)}
    return [start(path, {**shared, "SLURM_PROCID": str(rank)}, *options, code=code) for rank in ranks]


def finish(launchers):
    for launcher in launchers:
        launcher.stdin.close()
    return "".join(launcher.stderr.read() for launcher in launchers), [it.wait() for it in launchers]


def run_together(path, environments, *options):
    """Where nothing says how many launchers there are, each that finds itself the last prints a summary.

    So none of these ends until all have started.
    """
    launchers = [start(path, variables, *options, code="open(0).read()") for variables in environments]
    wait_until(lambda: len(list(path.glob("*.lane"))) == len(launchers))
    return finish(launchers)


def test_many_launchers_at_once_print_one_summary(tmp_path):
    said, statuses = finish(srun(tmp_path / "run", range(24), 24))
    assert (statuses, said.count("Losses:"), "Losses:    none" in said) == ([0] * 24, 1, True)
    assert Run(tmp_path / "run").column(RANKS) == list(range(24))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_ranks_picks_some(tmp_path, record):
    said, statuses = finish(srun(tmp_path / "run", range(4), 4, "--ranks=0,2-3"))
    assert (Run(tmp_path / "run").column(RANKS), statuses) == ([0, 2, 3], [0] * 4)
    assert "Losses:    none" in said
    run = record("--ranks=1,4", PYTHON, "-c", SPAWN, *range(6))
    assert (run.column(RANKS), run.stdout, run.losses()) == ([1, 4], "ran\n" * 6, [])
    assert "as in 0,8-15" in lanescope("record", "--ranks=3-1", "true", status=2).stderr


def test_a_rank_that_never_started_is_named(tmp_path, record):
    finish(srun(tmp_path / "run", [1], 3))
    assert Run(tmp_path / "run").losses() == [
        "the run has nothing of ranks 0,2 of 3: never started, recorded elsewhere, or lost"
    ]
    (reason,) = record("--ranks=2-9", PYTHON, "-c", SPAWN, 0, 2, 5).losses()
    assert "nothing of ranks 3-4 of 6" in reason


@pytest.mark.parametrize(
    ("offset", "said"), [(70, "nothing of rank 1 of 3"), (-200, "rank 1: damaged stretches")]
)
def test_a_rank_with_a_damaged_file_is_named_and_the_others_are_read(tmp_path, offset, said):
    finish(srun(tmp_path / "run", range(3), 3))
    run = Run(tmp_path / "run")
    (lane,) = run.path.glob(f"*-{run.value('SELECT pid FROM processes WHERE rank = 1')}-*.lane")
    data = bytearray(lane.read_bytes())
    data[offset] ^= 0xFF
    lane.write_bytes(data)
    assert said in lanescope("report", run.path).stdout
    assert {0, 2} <= set(run.column("SELECT DISTINCT rank FROM spans JOIN processes USING (process)"))


def test_two_jobs_aimed_at_one_folder_do_not_mix(tmp_path):
    jobs = [
        srun(tmp_path / "run", range(3), 3, job=job, code=f"import sys; sys.stdin.read(); {job}")
        for job in "78"
    ]
    outcomes = sorted((finish(job) for job in jobs), key=lambda outcome: outcome[1])
    assert outcomes[0][1] == [0] * 3 and 0 not in outcomes[1][1]
    assert outcomes[1][0].count("fix: choose") == 3
    assert Run(tmp_path / "run").rows("SELECT count(*), count(DISTINCT command) FROM processes") == [(3, 1)]


def test_a_name_ties_launchers_that_have_no_ranks(tmp_path):
    said, statuses = run_together(tmp_path / "run", [{}] * 3, "--job=night")
    assert (statuses, said.count("Losses:")) == ([0] * 3, 1)
    assert Run(tmp_path / "run").value("SELECT count(*) FROM processes") == 3


def test_a_name_that_a_killed_job_had_is_free_again(tmp_path):
    with Job(tmp_path / "run", "--job=night", PYTHON, "-c", "print(flush=True); input()") as job:
        job.read_line()
    assert "already holds a run" in finish([start(job.run.path, {}, "--job=night")])[0]
    assert finish([start(job.run.path, {}, "--job=night", "--force")])[1] == [0]
    assert job.run.column("SELECT exit FROM processes") == [0]


def test_a_rank_that_comes_after_the_others_have_ended_joins_them(tmp_path):
    for rank in range(2):
        assert finish(srun(tmp_path / "run", [rank], 2, "--force"))[1] == [0]
    assert (Run(tmp_path / "run").column(RANKS), len(list(tmp_path.iterdir()))) == ([0, 1], 1)


def test_a_launcher_with_a_rank_from_sbatch_hides_no_death(record):
    code = SPAWN.replace("print('ran')", "import os; os._exit(os.environ['RANK'] == '0')")
    run = record(PYTHON, "-c", code, *range(6), env={"SLURM_PROCID": "0"})
    assert "Ranks:     0-5; rank 0 ended with exit 1 at" in lanescope("report", run.path).stdout
    assert "--ranks 9" in record("--ranks=9", PYTHON, "-c", SPAWN, 0).losses()[0]


STARTERS = {
    "Intel MPI": {"PMI_RANK": "{rank}", "PMI_SIZE": "3", "I_MPI_HYDRA_UUID": "0a1b"},
    "Intel MPI in a Slurm step": {
        **{"PMI_RANK": "{rank}", "PMI_SIZE": "3", "I_MPI_HYDRA_UUID": "0a1b"},
        **{"SLURM_PROCID": "0", "SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "1"},
    },
    "PALS": {"PALS_RANKID": "{rank}", "PMIX_RANK": "{rank}", "PALS_APID": "0a1b"},
    "Flux": {"FLUX_TASK_RANK": "{rank}", "FLUX_JOB_SIZE": "3", "FLUX_JOB_ID": "f2Ab"},
    "PMIx": {"PMIX_RANK": "{rank}", "PMIX_NAMESPACE": "job.1"},
    "unknown, with PMI": {"PMI_RANK": "{rank}", "PMI_SIZE": "3"},
    "unknown, with torch's names": {"RANK": "{rank}", "WORLD_SIZE": "3"},
}


@pytest.mark.parametrize("variables", STARTERS.values(), ids=STARTERS)
def test_the_ranks_of_any_starter_fill_one_run(tmp_path, variables):
    def of_rank(rank):
        return {name: value.format(rank=rank) for name, value in variables.items()}

    said, statuses = run_together(tmp_path / "run", [of_rank(rank) for rank in range(3)])
    assert (statuses, said.count("Losses:")) == ([0] * 3, 1)
    assert Run(tmp_path / "run").column(RANKS) == [0, 1, 2]


def test_ranks_that_nothing_ties_together_are_told_of_job(tmp_path):
    outcomes = [finish([start(tmp_path / "run", {"ALPS_APP_PE": str(rank)})]) for rank in range(2)]
    assert [statuses for _, statuses in outcomes] == [[0], [1]]
    assert "--job NAME" in outcomes[1][0]


def test_a_recording_inside_another_takes_its_program_and_says_so(tmp_path, record):
    code = "import os\ndef work(): print(*map(os.getenv, ['CUDA_INJECTION64_PATH', 'LD_PRELOAD']))\nwork()"
    inner = [LANESCOPE, "record", "-q", "--gpu=off", "-o", tmp_path / "inner", PYTHON, "-c", code]
    outer = record("env", f"XDG_CACHE_HOME={tmp_path}", *inner)
    assert (outer.calls("work"), Run(tmp_path / "inner").calls("work")) == (0, 1)
    ((code, reason),) = outer.rows("SELECT code, reason FROM losses")
    assert (code, str(tmp_path / "inner") in reason) == ("recorded_elsewhere", True)
    assert Run(tmp_path / "inner").losses() == []
    injected, preloaded = outer.stdout.split()
    assert (injected, preloaded.startswith(str(tmp_path)), ":" in preloaded) == ("None", True, False)
