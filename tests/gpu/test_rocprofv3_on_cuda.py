"""AMD's files, filled by an NVIDIA GPU."""

import subprocess

from support.gpu import NEEDS_GPU
from support.harness import ROOT

pytestmark = NEEDS_GPU


def test_kernels_and_statistics(rocprofv3, tmp_path):
    subprocess.run(
        ["nvcc", "-O2", "-arch=native", ROOT / "bench/programs/launch.cu", "-o", tmp_path / "launch"],
        check=True,
    )
    done = rocprofv3("--kernel-trace", "--stats", "-f", "csv", "-o", "out", "--", "./launch")
    assert "warning" not in done.stderr
    rows = rocprofv3.rows("kernel_trace")
    assert {(row["Kernel_Name"], row["Agent_Id"]) for row in rows} == {("tick(int*)", "Agent 1")}
    assert len({row["Correlation_Id"] for row in rows}) == len(rows) == 500_000
    (stats,) = rocprofv3.rows("kernel_stats")
    total_ns = sum(row["End_Timestamp"] - row["Start_Timestamp"] for row in rows)
    assert (stats["Calls"], stats["TotalDurationNs"]) == (500_000, total_ns)
    assert rocprofv3.column("agent_info", "Vendor_Name")[1] == "NVIDIA"
    rocprofv3("--kernel-trace", "-M", "--stats", "-f", "csv", "-o", "out", "--", "./launch")
    assert rocprofv3.column("kernel_stats", "Name") == ["_Z4tickPi"]
