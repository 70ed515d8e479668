"""rocprofv3's CSV after it has been through pandas or a spreadsheet."""

import csv
import io

import pytest
from support.chrome_json import loss_counts
from support.harness import Run

HEADER = (
    "Kind,Agent_Id,Stream_Id,Kernel_Name,Correlation_Id,Start_Timestamp,End_Timestamp,"
    "Workgroup_Size_X,Grid_Size_X"
)
ROWS = [
    ["KERNEL_DISPATCH", "Agent 1", 3, "axpy", 4, 19557488845487, 19557488850487, 64, 6400],
    ["KERNEL_DISPATCH", "Agent 1", 3, "axpy", 1005, 19557488860806, 19557488865806, 64, 128000],
]
OPS = "SELECT device, stream, correlation, end_ns - start_ns, grid_x FROM device_ops ORDER BY start_ns"


def write(path, rows=ROWS, number=str, **dialect):
    cells = [[number(cell) if isinstance(cell, int) else cell for cell in row] for row in rows]
    csv.writer(text := io.StringIO(), **dialect).writerows([HEADER.split(","), *cells])
    (path / "out_kernel_trace.csv").write_text(text.getvalue(), newline="")
    return Run(path / "out_kernel_trace.csv")


@pytest.mark.parametrize(
    "change",
    [
        dict(number="{}.0".format),
        dict(number="{}.000".format),
        dict(number="{},00".format, delimiter=";"),
        dict(number="{:,}".format),
        dict(number=lambda value: f"{value:,}".replace(",", "."), delimiter=";"),
        dict(lineterminator="\r"),
        dict(rows=[*ROWS, ["Total", "", "", "", "", 39114977706293, 39114977716293, 128, 134400]]),
        dict(rows=[*ROWS, ["", 2, 6, "Total", 1009, 39114977706293, 39114977716293, 128, 134400]]),
        dict(rows=[ROWS[0], HEADER.split(","), ROWS[1]]),
    ],
    ids=[
        "floats",
        "three decimals",
        "decimal commas",
        "thousands",
        "thousands with dots",
        "CR",
        "total",
        "total among the names",
        "two headers",
    ],
)
def test_the_ops_stay_the_same(tmp_path, change):
    run = write(tmp_path, **change)
    assert (run.rows(OPS), run.losses()) == ([("1", 3, 4, 5000, 100), ("1", 3, 1005, 5000, 2000)], [])


@pytest.mark.parametrize(
    "row",
    [
        ["Summe", "", "", "", "", 10, 20, 1, 1],
        ["Summe", 2, 6, "", 9, 10, 20, 1, 1],
        ["", 2, 6, "", 9, 10, 20, 1, 1],
        [first + second for first, second in zip(*ROWS)],
        [*ROWS[1][:4], "#REF!", *ROWS[1][5:]],
    ],
)
def test_a_row_that_is_no_kernel_is_a_loss(tmp_path, row):
    run = write(tmp_path, [ROWS[0], row])
    assert (len(run.rows(OPS)), loss_counts(run)) == (1, [("damaged", 1)])


def test_a_kernel_may_be_called_sum(tmp_path):
    path = tmp_path / "out_kernel_trace.csv"
    path.write_text(
        "Kernel_Name,Kind,Agent_Id,Start_Timestamp,End_Timestamp\n"
        "sum,KERNEL_DISPATCH,1,100,150\nmean,KERNEL_DISPATCH,1,200,250\nTotal,,2,300,400\n"
    )
    run = Run(path)
    assert (run.column("SELECT name FROM device_ops ORDER BY start_ns"), run.losses()) == (
        ["sum", "mean"],
        [],
    )
