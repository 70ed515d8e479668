"""The generated tables and structures, against the installed headers as a C compiler reads them."""

import ctypes
import importlib
import re
import subprocess
from pathlib import Path

import pytest
from support.harness import ROOT

GENERATED = ROOT / "crates/level-zero/src/generated"
HEADERS = sorted(Path("/usr/include/level_zero").glob("ze*_ddi.h"))
CURRENT = ROOT / ".tools/level-zero-headers/usr/include/level_zero"
CURRENT_HEADERS = [CURRENT / f"{api}_api.h" for api in ("ze", "zet", "zes", "zer")]


def version_in(path):
    return tuple(map(int, re.search(r"v\d+\.\d+-r(\d+)\.(\d+)\.(\d+)", path.read_text()).groups()))


@pytest.fixture
def covered():
    """The folder of the newest headers whose every declaration the bindings must have.

    Later headers than the bindings' own declare more. They keep each layout and value, which are
    always checked.
    """
    ours, installed = version_in(GENERATED / "each_aggregate.rs"), version_in(CURRENT / "ze_api.h")
    assert installed >= ours, "remove .tools/level-zero-headers, and run scripts/setup"
    return CURRENT if installed == ours else HEADERS[0].parent


def printed_by(folder, compiler, name, source):
    (folder / name).write_text(source)
    subprocess.run([*compiler, folder / name, "-o", folder / "program"], check=True, capture_output=True)
    return subprocess.check_output([folder / "program"], text=True).split()


def printed_by_c(folder, headers, values):
    includes = "".join(f"#include <{header}>\n" for header in ["stdio.h", "stddef.h", *headers])
    lines = "".join(f'printf("%zu\\n", (size_t)({value}));\n' for value in values)
    return printed_by(folder, ["cc"], "program.c", f"{includes}int main(void) {{ {lines} }}")


def assert_c_agrees(folder, ours):
    """`ours` has a number for each of some expressions of C."""
    assert ours == dict(zip(ours, map(int, printed_by_c(folder, CURRENT_HEADERS, ours))))


def declared_aggregates(headers):
    text = "".join(header.read_text() for header in headers)
    return set(re.findall(r"^typedef (?:struct|union) _(\w+)$", text, re.M))


def layout(name, size, alignment, fields):
    found = {f"sizeof({name})": size, f"_Alignof({name})": alignment}
    for field, offset, size in fields:
        found |= {f"offsetof({name}, {field})": offset, f"sizeof((({name} *)0)->{field})": size}
    return found


def test_level_zero_structures_in_rust_have_the_layouts_that_c_gives_them(tmp_path, covered):
    bodies = dict(re.findall(r"(?:struct|union) (\w+) {(.*)}", (GENERATED / "each_aggregate.rs").read_text()))
    missing = declared_aggregates(covered.glob("ze*_api.h")) - set(bodies)
    assert all(name.endswith(("_params_t", "_callbacks_t")) for name in missing) and len(bodies) > 300
    bodies["ze_callbacks_t"], expressions = "", {}
    for name, body in bodies.items():
        fields = [
            (field.removesuffix("_"), f"std::mem::offset_of!({name}, {field})", f"size_of::<{kind}>()")
            for field, kind in re.findall(r"(\w+): ([^,]+)", body)
        ]
        expressions |= layout(name, f"size_of::<{name}>()", f"align_of::<{name}>()", fields)
    # The bindings alone, without the modules that need other crates.
    library = re.sub(r"(?m)^pub mod .*", "", (GENERATED.parent / "lib.rs").read_text())
    source = library.replace('"generated/', f'"{GENERATED}/')
    source += f"const ALL: &[usize] = &[{', '.join(expressions.values())}];"
    source += 'fn main() { ALL.iter().for_each(|number| println!("{number}")) }'
    in_rust = printed_by(tmp_path, ["rustc", "--edition=2024"], "program.rs", source)
    assert_c_agrees(tmp_path, dict(zip(expressions, map(int, in_rust), strict=True)))


@pytest.fixture
def zet(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "python")
    return importlib.import_module("lanescope.zet")


def test_zet_structures_in_python_have_the_layouts_that_c_gives_them(tmp_path, zet, covered):
    kinds = {name: it for name, it in vars(zet).items() if name.endswith("_t") and name != "ze_callback_t"}
    assert set(kinds) > declared_aggregates([covered / "zet_api.h"])
    ours = {}
    for name, kind in kinds.items():
        fields = [
            (it, getattr(kind, it).offset, getattr(kind, it).size) for it, _ in getattr(kind, "_fields_", [])
        ]
        ours |= layout(name, ctypes.sizeof(kind), ctypes.alignment(kind), fields)
    assert_c_agrees(tmp_path, ours)


def test_zet_constants_in_python_have_the_values_that_c_gives_them(tmp_path, zet, covered):
    ours = {name: value for name, value in vars(zet).items() if isinstance(value, int)}
    for name in (name for name in zet.__all__ if name.endswith("_v")):
        prefix = name.replace("_flags_v", "_flag_v")[:-1].upper()
        ours |= {
            prefix + member.lstrip("_"): value for member, value in getattr(zet, name).__members__.items()
        }
    declared = re.findall(r"^ +(ZE\w+) = ", (covered / "zet_api.h").read_text(), re.M)
    assert set(ours) > {name for name in declared if not name.endswith("FORCE_UINT32")}
    if covered != CURRENT:
        ours = {name: value for name, value in ours.items() if "VERSION_CURRENT" not in name}
    assert_c_agrees(tmp_path, ours)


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
    slots = re.findall(
        r"(\d+) (cl\w+)\(", (ROOT / "crates/agent/src/sources/opencl/generated.rs").read_text()
    )
    offsets = [f"offsetof(cl_icd_dispatch, {name}) / sizeof(void *)" for _, name in slots]
    assert printed_by_c(tmp_path, ["CL/cl_icd.h"], offsets) == [slot for slot, _ in slots]
