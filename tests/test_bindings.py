"""The generated tables and structures, against the installed headers as a C compiler reads them."""

import re
import subprocess
from pathlib import Path

from harness import ROOT

GENERATED = ROOT / "crates/level-zero/src/generated"
HEADERS = sorted(Path("/usr/include/level_zero").glob("ze*_ddi.h"))


def printed_by(folder, compiler, name, source):
    (folder / name).write_text(source)
    subprocess.run([*compiler, folder / name, "-o", folder / "program"], check=True, capture_output=True)
    return subprocess.check_output([folder / "program"], text=True).split()


def printed_by_c(folder, headers, values):
    includes = "".join(f"#include <{header}>\n" for header in ["stdio.h", "stddef.h", *headers])
    lines = "".join(f'printf("%zu\\n", (size_t)({value}));\n' for value in values)
    return printed_by(folder, ["cc"], "program.c", f"{includes}int main(void) {{ {lines} }}")


def test_level_zero_structures_have_the_sizes_that_c_gives_them(tmp_path):
    declared = "".join(Path(str(header).replace("_ddi", "_api")).read_text() for header in HEADERS)
    ours = re.findall(r"(?:struct|union) (\w+) ", (GENERATED / "each_aggregate.rs").read_text())
    names = [name for name in ours if f"}} {name};" in declared]
    library = (ROOT / "crates/level-zero/src/lib.rs").read_text().replace('"generated/', f'"{GENERATED}/')
    lines = "".join(f'println!("{{}}", size_of::<{name}>());' for name in names)
    in_rust = printed_by(
        tmp_path, ["rustc", "--edition=2024"], "program.rs", f"{library}fn main() {{ {lines} }}"
    )
    assert len(names) > 150
    assert dict(zip(names, in_rust)) == dict(
        zip(names, printed_by_c(tmp_path, HEADERS, map("sizeof({})".format, names)))
    )


def test_level_zero_tables_have_just_the_slots_of_version_1_4():
    declared = "".join(header.read_text() for header in HEADERS)
    tables = dict(
        re.findall(r"(\w+ProcAddrTable) {(.*?)\n    }", (GENERATED / "each_table.rs").read_text(), re.S)
    )
    theirs = re.findall(r"_dditable_t\s*{([^}]*)}[^(]*?(\w+ProcAddrTable)\(", declared)
    assert len(theirs) == 53
    for body, getter in theirs:
        slots = [
            (index, name)
            for index, (since, name) in enumerate(re.findall(r"(\d+) (\w+)\(", tables[getter]))
            if int(since) <= 4
        ]
        assert slots == list(enumerate("".join(parts) for parts in re.findall(r"(\w+?)_pfn(\w+)_t ", body)))


def test_opencl_functions_have_their_slots(tmp_path):
    slots = re.findall(r"(\d+) (cl\w+)\(", (ROOT / "crates/agent/src/opencl/generated.rs").read_text())
    offsets = [f"offsetof(cl_icd_dispatch, {name}) / sizeof(void *)" for _, name in slots]
    assert printed_by_c(tmp_path, ["CL/cl_icd.h"], offsets) == [slot for slot, _ in slots]
