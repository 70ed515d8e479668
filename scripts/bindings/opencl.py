#!/usr/bin/env python3
"""Writes the agent's list of OpenCL functions, in the order of the dispatch table, from Khronos's headers."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from declarations import PRIMITIVES, Declaration, macro, without_comments, write

SCALARS = {"cl_int": "i32", "cl_uint": "u32", "cl_ulong": "u64", "cl_long": "i64"}
# Arrays, and the parameter or number that gives the length of each.
LENGTHS = {
    r"event_wait_list": "num_events_in_wait_list",
    r"event_list": "num_events",
    r"device_list|devices": "num_devices",
    r"mem_objects|mem_list": "num_mem_objects",
    r"\w+_work_(size|offset)": "work_dim",
    r"(\w+_)?(origin|region)": "3",
}
# Lists that a call fills. The parameter before each gives its room, and the one after how many there are.
OUTPUT_LISTS = {"platforms", "devices", "out_devices", "kernels"}


def target(parameter: Declaration, names: list[str]) -> str:
    if parameter.stars != 1 or parameter.base in ("void", "char"):
        return ""
    if not parameter.is_const and parameter.name in OUTPUT_LISTS:
        index = names.index(parameter.name)
        return f" [output ({names[index - 1]}, {names[index + 1]})]"
    for pattern, length in LENGTHS.items():
        if re.fullmatch(pattern, parameter.name) and (length in names or length.isdigit()):
            return f" [input {length}]"
    if parameter.name == "errcode_ret":
        return " [always]"
    is_one_value = re.fullmatch(r"event|num_\w+|\w+_ret|\w+_pitch|\w+_timestamp", parameter.name)
    return " [output]" if is_one_value and not parameter.is_const else ""


def functions(code: str) -> Iterator[str]:
    aliases = {name: base for base, name in re.findall(r"typedef\s+(\w+|unsigned int)\s+(cl_\w+)\s*;", code)}
    handles = set(re.findall(r"typedef\s+(?:struct\s+\w+|void)\s*\*\s*(\w+)\s*;", code))

    def rename(name: str) -> str:
        if name in SCALARS or name in PRIMITIVES:
            return SCALARS.get(name) or PRIMITIVES[name]
        return "Handle" if name in handles else rename(aliases[name]) if name in aliases else "c_void"

    # A callback is only an address here.
    code = re.sub(r"\w+\s*\(\s*CL_CALLBACK\s*\*\s*(\w+)\s*\)\s*\([^()]*\)", r"const void* \1", code)
    prototype = r"CL_API_ENTRY\s+(?:CL_API_PREFIX\w+\s+)?([\w\s*]+?)CL_API_CALL\s+(\w+)\s*\(([^()]*)\)"
    prototypes = {name: (result, body) for result, name, body in re.findall(prototype, code)}
    table = code.split("struct _cl_icd_dispatch {")[1].split("}")[0]
    for slot, name in enumerate(re.findall(r"(\w+);", table)):
        if re.search("D3D|DX9", name):
            continue
        result, body = prototypes[name]
        texts = [re.sub(r"(\w+)\[\]", r"*\1", text) for text in body.split(",")]
        parameters = [Declaration.parse(text) for text in texts if body.strip() != "void"]
        names = [parameter.name for parameter in parameters]
        listed = ", ".join(f"{p.name}: {p.rust_type(rename)}{target(p, names)}" for p in parameters)
        returned = Declaration.parse(f"{result} result").rust_type(rename)
        yield f"{slot} {name}({listed}) -> {'()' if returned == 'c_void' else returned};"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the one that holds cl.h")
    folder = parser.parse_args().folder
    headers = [
        (folder / f"cl{part}.h").read_text() for part in ("", "_platform", "_gl", "_egl", "_ext", "_icd")
    ]
    error_section = headers[0].split("/* Error Codes */")[1].split("/*")[0]
    errors = [f"{value} => {name}," for name, value in re.findall(r"#define (\w+) +(-?\d+)", error_section)]
    lines = [
        *macro("each_function", functions(without_comments("".join(headers)))),
        *macro("each_status", errors),
    ]
    write("crates/agent/src/sources/opencl/generated.rs", __file__, "the OpenCL 3.0 headers", lines)


if __name__ == "__main__":
    main()
