"""Runs the user's program as the real `__main__`, with tracing on from its first line to its last."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType, TracebackType

from . import instrumenter


def compiled(path: str) -> CodeType:
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def show_only_the_programs_frames() -> None:
    """Hides this runner's frames from the traceback that is about to end the interpreter."""
    hook, own = sys.excepthook, (globals(), vars(runpy))

    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames and any(frames.tb_frame.f_globals is each for each in own):
            frames = frames.tb_next
        sys.excepthook = hook
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show


def run(start: str, instrumenter_file: str, form: str, program: str, *arguments: str) -> None:
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    sys.argv = [form or program, *arguments]
    if form != "-m" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = "" if form else os.path.dirname(program)

    code = None
    if form == "-c":
        code = compile(program, "<string>", "exec", dont_inherit=True)
    elif not form:
        vars(main).update(__file__=program, __cached__=None, __loader__=SourceFileLoader("__main__", program))
        code = compiled(program)
    if instrumenter_file:
        exec(
            compiled(instrumenter_file),
            {"__name__": "scorep_instrumenter_file", "__file__": instrumenter_file},
        )

    if start == "on":
        instrumenter.register()
    try:
        if code:
            exec(code, vars(main))
        else:
            # This is what `python -m` itself calls, so the module's spec and the errors are the same.
            vars(runpy)["_run_module_as_main"](program)
    finally:
        instrumenter.unregister()


if __name__ == "__main__":
    # This module is about to lose its place in `sys.modules`, so it is kept alive here.
    this_module = sys.modules["__main__"]
    try:
        run(*sys.argv[1:])
    except SystemExit:
        raise
    except BaseException:
        show_only_the_programs_frames()
        raise
