"""`scorep.user`, `scorep.instrumenter` and the older interface, under the launcher."""

import re

import pytest
from support.harness import PYTHON, Run

each_type = pytest.mark.parametrize(
    "kind", [f"--instrumenter-type={kind}" for kind in ("cProfile", "profile", "cTrace", "trace")]
)
UNMATCHED = (
    "SCOREP_BINDING_PYTHON ERROR: There was a region exit without an enter!\n"
    'SCOREP_BINDING_PYTHON ERROR: For details look for "error_region" in the trace or profile.\n'
)
USER_REGIONS = """
    import scorep.instrumenter, scorep.user
    @scorep.user.region("decorated")
    def named(): "Its text."
    @scorep.user.region()
    def unnamed(): pass
    scorep.user.region_begin("by hand")
    with scorep.user.region("block") as block:
        named()
    scorep.user.region_end("by hand")
    with scorep.instrumenter.enable():
        unnamed()
    with scorep.instrumenter.disable():
        unnamed()
    print(named.__name__, named.__doc__, named.__wrapped__.__name__, block.region_name)
"""
PRINTED = "named Its text. named block\n"


@each_type
def test_user_regions_with_tracing_off(scorep, kind):
    trace = scorep.trace(USER_REGIONS, "--nopython", kind, stdout=PRINTED)
    assert trace.visits == {"user:by hand": 1, "user:block": 1, "user:decorated": 1, "__main__:unnamed": 2}
    assert trace.of("ENTER")[2][0] == ("user:by hand", "user:block", "user:decorated")
    for region, line in [("user:decorated", 2), ("__main__:unnamed", 4), ("user:by hand", 6)]:
        assert re.search(f'File: "{scorep.folder}/script.py" .* Begin: {line},', trace.definition(region))


def test_the_package_itself_never_shows(scorep, python):
    trace = scorep.trace(USER_REGIONS, stdout=PRINTED, python=python)
    regions = {"user:by hand": 1, "user:block": 1, "user:decorated": 1}
    assert trace.visits == {"__main__:<module>": 1, "__main__:named": 1, "__main__:unnamed": 2, **regions}


def test_with_no_launcher_it_all_runs_and_records_nothing(scorep):
    done = scorep.call(PYTHON, scorep.write("script.py", USER_REGIONS + "    scorep.user.region_end('x')"))
    assert (done.stdout, done.stderr, scorep.experiment.exists()) == (PRINTED, "", False)
    assert (
        "RuntimeError"
        in scorep.call(PYTHON, "-c", "import scorep\nwith scorep.user.region(): 0", status=1).stderr
    )


def test_under_record_the_regions_are_markers(scorep, record):
    run = record(PYTHON, scorep.folder / scorep.write("script.py", USER_REGIONS), env=scorep.env)
    assert run.counts("kind = 'marker'") == {"user:by hand": 1, "user:block": 1, "user:decorated": 1}


def test_switches_nest_and_restore(scorep, python):
    source = """
        import scorep
        enable, disable = scorep.instrumenter.enable, scorep.instrumenter.disable
        def seen(): pass
        def unseen(): pass
        @enable("on")
        def recursive(depth):
            with disable("off") as nothing, disable("no change"):
                unseen()
                if depth: recursive(depth - 1)
                unseen()
            seen()
        unseen(), recursive(1), unseen()
        print(scorep.instrumenter.get_instrumenter().get_registered())
        scorep.instrumenter.register(), scorep.instrumenter.register()
        seen()
        scorep.instrumenter.unregister()
        unseen()
    """
    trace = scorep.trace(source, "--noinstrumenter", stdout="False\n", python=python)
    switches = {"user_instrumenter:on": 2, "user_instrumenter:off": 2}
    assert trace.visits == {"__main__:recursive": 2, "__main__:seen": 3, **switches}


def test_a_switch_holds_for_its_thread_and_for_later_ones(scorep, python_of_each_hook):
    source = """
        import threading, scorep
        def earlier(): pass
        def during(): pass
        def later(): pass
        def start(function):
            go = threading.Event()
            thread = threading.Thread(target=lambda: (go.wait(), function()))
            thread.start()
            return lambda: (go.set(), thread.join())
        first = start(earlier)
        with scorep.instrumenter.enable():
            second = start(during)
            first()
        start(later)(), second()
    """
    visits = scorep.trace(source, "--noinstrumenter", python=python_of_each_hook).visits
    assert [visits[f"__main__:{name}"] for name in ("earlier", "during", "later")] == [0, 1, 0]


def test_region_names(scorep, python):
    scorep.write("scorep_demo.py", "def helper(): pass")
    source = """
        import scorep_demo
        class Base:
            def foo(self): return (lambda: self)()
            def other(this): pass
            @staticmethod
            def static(): pass
        class Derived(Base): pass
        def foo():
            def nested(): yield 1
            return list(nested())
        def _unsetprofile(): pass
        Derived().foo(), Base().foo(), Base().other(), Base.static(), foo()
        scorep_demo.helper(), _unsetprofile()
        exec("def loose(): pass\\nloose()", {})
    """
    trace = scorep.trace(source, python=python)
    assert {
        name: count
        for name, count in trace.visits.items()
        if not re.search("importlib|zipimport|_distutils", name)
    } == {
        **{f"__main__:{name}": 1 for name in ("<module>", "Base", "Derived", "other", "static", "foo")},
        **{"__main__.Derived:foo": 2, "__main__.Derived:<lambda>": 2, "__main__:nested": 2},
        **{"scorep_demo:<module>": 1, "scorep_demo:helper": 1, "unknown:<module>": 1, "unknown:loose": 1},
    }
    assert any(name.startswith("importlib._bootstrap") for name in trace.visits)
    assert f'File: "{scorep.folder}/<string>"' in trace.definition("unknown:loose")


@each_type
def test_an_instrumenter_file(scorep, kind):
    scorep.write("library.py", "def chosen(): pass\nclass Left:\n    def alone(self): pass")
    file = scorep.write("setup.py", "import library, scorep\nscorep.user.instrument_module(library)")
    source = "import library\nlibrary.chosen(), library.Left().alone()\nprint('scorep' in globals())"
    trace = scorep.trace(source, "--nopython", kind, f"--instrumenter-file={file}", stdout="False\n")
    assert trace.visits == {"library:chosen": 1}


def test_parameters_keep_their_own_names_and_types(scorep):
    source = """
        from scorep.user import *
        with region("outer"):
            parameter_int("a", -2**63), parameter_int("b", 2)
            parameter_uint("c", 2**64 - 1), parameter_string("d", "é")
    """
    trace = scorep.trace(source, "--nopython")
    found = [
        (kind, stack, *re.findall(r'"(.)" <\d+>, Value: (\S+)', text)[0])
        for kind, stack, text in trace.paths
        if "PARAM" in kind
    ]
    assert found == [
        ("PARAMETER_INT64", ("user:outer",), "a", str(-(2**63))),
        ("PARAMETER_INT64", ("user:outer",), "b", "2"),
        ("PARAMETER_UINT64", ("user:outer",), "c", str(2**64 - 1)),
        ("PARAMETER_STRING", ("user:outer",), "d", '"é"'),
    ]


@each_type
def test_rewind(scorep, kind):
    source = """
        from scorep.user import *
        def kept(): pass
        def dropped(): parameter_int("gone", 1)
        rewind_begin("a"), kept(), rewind_end("a", False)
        rewind_begin("a"), dropped(), rewind_begin("inner"), dropped(), rewind_end("a", True)
        rewind_end("inner", True), kept()
    """
    warning = "scorep: Warning: rewind_end('inner') has no rewind_begin on this thread, and drops nothing\n"
    trace = scorep.trace(source, kind, stderr=warning)
    assert (trace.visits, trace.of("PARAMETER_INT64")) == ({"__main__:<module>": 1, "__main__:kept": 2}, [])
    (off, on) = [event[2:] for event in trace.events if event[0] == "MEASUREMENT_ON_OFF"]
    assert (off[0], off[1], on[1]) == (on[0], "Mode: OFF", "Mode: ON")


def test_recording_off_and_on(scorep):
    source = """
        from scorep.user import *
        def work():
            with region("inside"): parameter_int("step", 1)
        work(), disable_recording(), work(), enable_recording(), work()
    """
    trace = scorep.trace(source)
    assert trace.visits == {"__main__:<module>": 1, "__main__:work": 2, "user:inside": 2}
    assert [text for _, text in trace.of("MEASUREMENT_ON_OFF")] == ["Mode: OFF", "Mode: ON"]


@each_type
def test_an_end_with_no_begin_gives_the_error_region(scorep, kind):
    source = "import scorep\nscorep.user.region_end('test_region')\nscorep.user.region_end('other')"
    trace = scorep.trace(source, "--nopython", kind, stderr=UNMATCHED)
    values = [(stack, *re.findall('"(.*?)"', text)) for stack, text in trace.of("PARAMETER_STRING")]
    assert values == [
        (("error_region",), "leave-region", name) for name in ("user:test_region", "user:other")
    ]
    assert 'File: "scorep.cpp"' in trace.definition("error_region")


def test_regions_ended_out_of_order_still_nest(scorep):
    source = """
        import threading, time
        from scorep.user import *
        def begin(name): region_begin(name), time.sleep(0.002)
        def end(name): time.sleep(0.002), region_end(name)
        begin("a"), begin("b"), end("a"), begin("never ended"), end("b"), begin("moved")
        thread = threading.Thread(target=end, args=["moved"])
        thread.start(), thread.join()
    """
    visits = scorep.trace(source).visits
    assert (visits["__main__:begin"], visits["__main__:end"]) == (4, 3)
    assert all(visits[f"user:{name}"] for name in ("a", "b", "never ended", "moved"))


@each_type
def test_force_finalize_writes_now_and_drops_the_rest(scorep, kind):
    source = """
        import os, scorep
        def before(): pass
        def after(): pass
        before(), scorep.user.force_finalize(), scorep.user.enable_recording(), after()
        import shutil
        scorep.user.reregister_exit_handler()
        shutil.copytree(os.environ["SCOREP_EXPERIMENT_DIRECTORY"], "copy")
    """
    assert scorep.trace(source, kind).visits == {"__main__:<module>": 1, "__main__:before": 1}
    assert Run(scorep.folder / "copy").calls("__main__:before") == 1


def test_the_older_interface(scorep):
    source = """
        import scorep.user, scorep_bindings as old
        from scorep import scorep_bindings
        scorep.user.oa_region_begin("phase one")
        old.region_begin("solver", "step", "/src/solver.py", 7), old.region_begin("scorep.strace", "f", "", 0)
        old.parameter_int("a", 1), old.parameter_uint("b", 2), old.parameter_string("c", "3")
        old.region_end("scorep.user", "f"), scorep_bindings.region_end("solver", "step")
        scorep.user.oa_region_end("phase one")
        old.oa_region_begin("phase two", "/src/solver.py", 9), old.oa_region_end("phase two")
        old.disable_recording(), old.oa_region_begin("unseen", "", 0)
        old.enable_recording(), old.oa_region_end("unseen")
        print(old.get_expiriment_dir_name())
    """
    trace = scorep.trace(source, "--nopython", stdout=f"{scorep.experiment}\n")
    assert trace.visits == {"phase one": 1, "solver:step": 1, "phase two": 1}
    assert [stack for kind, stack, _ in trace.paths if "PARAM" in kind] == [("phase one", "solver:step")] * 3
    assert ["PHASE" in trace.definition(name) for name in trace.visits] == [True, False, True]
    assert re.search('File: "/src/solver.py" .* Begin: 7,', trace.definition("solver:step"))


def test_the_other_names(scorep):
    source = """
        import os, scorep, scorep.helper, scorep.subsystem
        print(scorep.__version__, scorep.instrumenter.has_c_instrumenter())
        print(scorep.instrumenter.get_instrumenter().get_registered())
        for path in ["/a", "/b", "/a"]: scorep.helper.add_to_ld_library_path(path)
        print(os.environ["LD_LIBRARY_PATH"])
        for backup in [None, "old.so", ""]:
            os.environ["LD_PRELOAD"] = "new.so"
            if backup is not None: os.environ["SCOREP_LD_PRELOAD_BACKUP"] = backup
            scorep.subsystem.reset_preload()
            print(os.environ.get("LD_PRELOAD"))
    """
    done = scorep.call(PYTHON, scorep.write("script.py", source), LD_LIBRARY_PATH="")
    assert done.stdout.split() == ["4.5.1", "True", "None", "/b:/a", "new.so", "old.so", "None"]
