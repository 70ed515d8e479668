"""Uses a profiler or debugger of its own, and prints what that saw: other_tools.py TOOL."""

import bdb
import cProfile
import pstats
import sys
import threading


def work():
    pass


def five_calls():
    for _ in range(5):
        work()


def profile():
    profiler = cProfile.Profile()
    profiler.runcall(five_calls)
    print([stats[0] for (_, _, name), stats in pstats.Stats(profiler).stats.items() if name == "work"])


def profile_under_an_audit_hook():
    sys.addaudithook(lambda event, _: len(event))
    profile()


def take_monitoring_ids():
    for tool in (4, 3) if hasattr(sys, "monitoring") else ():
        sys.monitoring.use_tool_id(tool, "mine")
        assert sys.monitoring.get_events(tool) == 0
    five_calls()
    print("taken")


def profile_on_a_thread():
    thread = threading.Thread(target=profile)
    thread.start()
    thread.join()


def set_profile():
    events = []
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append((frame.f_code.co_name, event)))
    five_calls()
    sys.setprofile(before)
    print(before, sys.gettrace(), events)


def set_profile_on_a_thread():
    thread = threading.Thread(target=set_profile)
    thread.start()
    thread.join()


def debug():
    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            print(frame.f_code.co_name, frame.f_lineno)

    Stepper().runcall(five_calls)


work()
globals()[sys.argv[1]]()
work()
