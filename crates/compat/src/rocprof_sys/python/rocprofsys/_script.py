"""Runs the user's script as the real `__main__`. rocprof-sys-python starts this file by its path."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType


def compiled(path: str) -> CodeType:
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def run(start: str, setup: str, script: str, *arguments: str) -> None:
    package = os.path.dirname(os.path.realpath(__file__))
    has_script_folder = sys.path[0] == package
    # This makes the import find our package, even where AMD's is installed.
    sys.path[:has_script_folder] = [os.path.dirname(package)]
    from rocprofsys import initialize, noprofile, profile

    sys.path[:1] = [os.path.dirname(os.path.realpath(script))] * has_script_folder
    initialize()
    vars(builtins).update(profile=profile(), trace=profile(), noprofile=noprofile(), notrace=noprofile())
    main, path = ModuleType("__main__"), os.path.abspath(script)
    vars(main).update(__builtins__=builtins, __file__=path, __loader__=SourceFileLoader("__main__", path))
    sys.modules["__main__"], sys.argv = main, [script, *arguments]
    if setup:
        exec(compiled(setup), vars(main))
    code = compiled(path)
    if start == "on":
        profile().runctx(code, vars(main), None)
    else:
        exec(code, vars(main))


if __name__ == "__main__":
    # This module is about to lose its place in `sys.modules`, so it is kept alive here.
    this_module = sys.modules["__main__"]
    try:
        run(*sys.argv[1:])
    except Exception as error:
        # The traceback begins in the script, as it would without this runner.
        frames, package = error.__traceback__, os.path.dirname(__file__)
        while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) in (
            package,
            os.path.realpath(package),
        ):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
