"""OTF2 archives, through the library's own readers and its writer."""

import re
import subprocess
from collections import Counter, defaultdict

import otf2
from otf2.enums import (
    CollectiveOp,
    GroupType,
    IoAccessMode,
    IoOperationMode,
    IoParadigmClass,
    IoParadigmFlag,
    IoSeekOption,
    LocationGroupType,
    LocationType,
    MeasurementMode,
    Paradigm,
    ParameterType,
    RegionRole,
    Type,
)

from .harness import lanescope

EVENT = re.compile(r"^([A-Z_0-9]+) +(\d+) +(\d+) *(.*)$", re.MULTILINE)


def printed(anchor, *options):
    done = subprocess.run(["otf2-print", "-Werror", *options, anchor], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def printed_events(anchor):
    """The kind, the location, the time and the rest."""
    return [(kind, int(where), int(time), rest) for kind, where, time, rest in EVENT.findall(printed(anchor))]


class Archive:
    """Both readers accept it, its times rise, and its enters and leaves nest."""

    def __init__(self, anchor):
        self.anchor = anchor
        printed(anchor, "--silent")
        # The location, region, start and end, the enter's attributes, and the names of the regions around it.
        self.visits = []
        self.others = []
        stacks, latest, counts = defaultdict(list), {}, Counter()
        with otf2.reader.open(str(anchor)) as reader:
            self.definitions = reader.definitions
            clock = reader.definitions.clock_properties
            for location, event in reader.events:
                assert latest.get(location, clock.global_offset) <= event.time
                assert event.time <= clock.global_offset + clock.trace_length
                latest[location] = event.time
                counts[location] += 1
                self._add(location, event, stacks[location])
        assert not any(stacks.values())
        assert all(counts[it] == it.number_of_events for it in self.definitions.locations)

    def _add(self, location, event, stack):
        if isinstance(event, otf2.events.Enter):
            stack.append(event)
        elif isinstance(event, otf2.events.Leave):
            enter = stack.pop()
            assert enter.region == event.region
            attributes = {key.name: value for key, value in (enter.attributes or {}).items()}
            around = [it.region.name for it in stack[-8:]]
            self.visits.append((location, event.region, enter.time, event.time, attributes, around))
        else:
            self.others.append((location, event))

    def counts(self):
        """By name. A marker's further pieces do not count."""
        whole = (it for it in self.visits if "lanescope::continued" not in it[4])
        return Counter(region.name for _, region, *_ in whole)

    def location_names(self):
        return [location.name for location in self.definitions.locations]


def export(trace, folder, *options):
    lanescope("export", trace, "--format", "otf2", "-o", folder, *options)
    return Archive(folder / "traces.otf2")


def write_job(folder):
    """Two ranks, on a clock that counts microseconds, with an event of each kind that has a table."""
    with otf2.writer.open(str(folder), timer_resolution=1_000_000) as archive:
        define = archive.definitions
        node = define.system_tree_node("node7")
        groups = [define.location_group(f"MPI Rank {rank}", system_tree_parent=node) for rank in range(2)]
        masters = [define.location("Master thread", group=group) for group in groups]
        mpi = {"paradigm": Paradigm.MPI}
        define.group("all", group_type=GroupType.COMM_LOCATIONS, members=masters, **mpi)
        backwards = define.group("backwards", group_type=GroupType.COMM_GROUP, members=[1, 0], **mpi)
        comm = define.comm("backwards", group=backwards)
        main = define.region(
            "__main__:main", paradigm=Paradigm.USER, source_file="/a.py", begin_line_number=4
        )
        post, wait = (define.region(name, source_file="MPI", **mpi) for name in ["MPI_Start", "MPI_Wait"])
        first, second = (archive.event_writer_from_location(location) for location in masters)
        pid = define.attribute("ProcessId", type=Type.UINT32)
        noise = {define.attribute(str(it), type=it): 1 for it in [Type.INT8, Type.UINT16, Type.FLOAT]}
        for rank, events in enumerate([first, second]):
            events.program_begin(1, "app", ["a b"], attributes={**noise, pid: 50 + rank})
            events.enter(2, main)
            events.enter(10, post)
            if rank == 0:
                events.mpi_isend(11, 0, comm, 5, 100, 1)
            else:
                events.mpi_irecv_request(11, 1)
            events.non_blocking_collective_request(12, 2)
            events.leave(13, post)
            events.enter(20, wait)
            events.mpi_request_test(21, 1)
            if rank == 0:
                events.mpi_isend_complete(22, 1)
            else:
                events.mpi_irecv(22, 1, comm, 5, 100, 1)
            events.non_blocking_collective_complete(
                23, CollectiveOp.BCAST, comm, 0, 8 * rank, 8 - 8 * rank, 2
            )
            events.leave(24, wait)
        write_io(define, node, first)
        write_device(archive, node, groups[1])
        first.parameter_int(50, define.parameter("size", parameter_type=ParameterType.INT64), -3)
        first.parameter_string(51, define.parameter("mode", parameter_type=ParameterType.STRING), "fast")
        second.measurement_on_off(50, MeasurementMode.OFF)
        second.measurement_on_off(55, MeasurementMode.ON)
        second.thread_acquire_lock(56, Paradigm.PTHREAD, 1, 1)
        members = [
            define.metric_member("cycles", value_type=Type.INT64, exponent=3, unit="#"),
            define.metric_member("power", value_type=Type.DOUBLE, unit="W"),
        ]
        second.metric(57, define.metric_class(members), [-2, 1.5])
        for rank, events in enumerate([first, second]):
            events.leave(60, main)
            events.program_end(61, rank)
    return folder / "traces.otf2"


def write_io(define, node, events):
    posix = define.io_paradigm("POSIX", "POSIX I/O", IoParadigmClass.SERIAL, IoParadigmFlag.OS)
    handle = define.io_handle("", define.io_regular_file("/data/in", scope=node), posix)
    events.io_create_handle(30, handle, IoAccessMode.READ_ONLY, 0, 0)
    events.io_seek(31, handle, -4, IoSeekOption.FROM_END, 96)
    events.io_operation_begin(32, handle, IoOperationMode.READ, 0, 10, 1)
    events.io_operation_complete(35, handle, 4, 1)
    events.io_destroy_handle(36, handle)


def write_device(archive, node, process):
    define = archive.definitions
    device = define.location_group(
        "GPU 0",
        location_group_type=LocationGroupType.ACCELERATOR,
        system_tree_parent=node,
        creating_location_group=process,
    )
    stream = define.location("CUDA[0:7]", type=LocationType.ACCELERATOR_STREAM, group=device)
    events = archive.event_writer_from_location(stream)
    for start, name, role in [(30, "gemm", RegionRole.FUNCTION), (40, "copy", RegionRole.DATA_TRANSFER)]:
        region = define.region(name, paradigm=Paradigm.CUDA, region_role=role)
        events.enter(start, region)
        events.leave(start + 5, region)
