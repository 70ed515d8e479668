"""Groups, streamers, queries and calculation."""

import os
import time
from ctypes import byref, c_size_t, c_uint8, c_uint32, c_uint64
from math import isclose
from pathlib import Path

from lanescope import zet
from rig import EVENT, FOREVER, HERTZ, TIME, R, as_raw, scene, total

READ, WRITE = "GPU_MEMORY_BYTE_READ", "GPU_MEMORY_BYTE_WRITE"


def weighted(rows, name):
    """The nanoseconds that a percentage stands for."""
    return sum(row[name] / 100 * row["GpuTime"] for row in rows)


@scene()
def groups_and_metrics_are_listed(rig):
    described = [rig.describe(group) for group in rig.groups()]
    assert [(it.name, it.samplingType, it.domain) for it in described[:5]] == [
        (b"ComputeBasic", TIME, 1),
        (b"ComputeBasic", EVENT, 1),
        (b"MemoryProfile", TIME, 1),
        (b"MemoryProfile", EVENT, 1),
        (b"EuStallSampling", TIME, 100),
    ]
    assert [it.metricCount for it in described] == [len(rig.metrics(group)) for group in rig.groups()]
    metrics = {it.name.decode(): it for it in map(rig.describe_metric, rig.metrics(rig.group()))}
    assert (metrics[READ].resultUnits, metrics[READ].resultType) == (b"bytes", zet.zet_value_type_v.UINT64)
    assert str(metrics["QueryBeginTime"].metricType) == "zet_metric_type_v.TIMESTAMP"
    for asked, given in [(2, 2), (99, len(described))]:
        count, handles = c_uint32(asked), (zet.zet_metric_group_handle_t * 99)()
        rig.zetMetricGroupGet(rig.device, count, handles)
        assert count.value == sum(map(bool, handles)) == given
    rig.zetMetricGroupGet(rig.device, None, None, gives=R.ERROR_INVALID_NULL_POINTER)
    rig.zetMetricGet(None, c_uint32(), None, gives=R.ERROR_INVALID_NULL_HANDLE)


@scene()
def activation_replaces_the_set_and_takes_one_group_of_a_domain(rig):
    basic, memory, stalls = map(rig.group, ["ComputeBasic", "MemoryProfile", "EuStallSampling"])
    rig.streamer(basic, gives=R.NOT_READY)
    rig.activate(basic, memory, gives=R.ERROR_INVALID_ARGUMENT)
    rig.zetContextActivateMetricGroups(rig.context, rig.device, 1, None, gives=R.ERROR_INVALID_SIZE)
    rig.activate(basic, stalls)
    streamers = rig.streamer(basic), rig.streamer(stalls)
    rig.streamer(basic, gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    rig.activate(memory, gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    for streamer in streamers:
        rig.zetMetricStreamerClose(streamer)
    rig.zetMetricStreamerClose(streamers[0], gives=R.ERROR_INVALID_ARGUMENT)
    rig.activate(memory)
    rig.streamer(stalls, gives=R.NOT_READY)
    rig.streamer(memory)
    rig.streamer(rig.group(sampling=EVENT), gives=R.ERROR_INVALID_ARGUMENT)


@scene("kernel=1230000,active.other=10,read.other=100")
def samples_sum_to_the_work(rig):
    group = rig.group()
    rig.activate(group)
    streamer = rig.streamer(group)
    rig.launch(rig.kernel())
    rig.zetCommandListAppendMetricStreamerMarker(rig.list, streamer, 77)
    rig.launch(rig.kernel("other"), groups=3)
    rig.copy(1_000_003)
    rig.finish(then=0.001)
    raw = rig.drain(streamer)
    rows, ops = rig.rows(group, raw), rig.ops()
    assert total(rows, READ) == 6400 * 8 + 192 * 100 + 1_000_003
    assert total(rows, WRITE) == (6400 + 192) * 4 + 1_000_003
    assert (total(rows, "GPGPU_THREADGROUP_COUNT"), total(rows, "GPGPU_THREAD_COUNT")) == (103, 206)
    assert isclose(weighted(rows, "GpuBusy"), sum(op["end_ns"] - op["start_ns"] for op in ops), rel_tol=1e-6)
    for name, percent in [("XVE_ACTIVE", 70), ("XVE_STALL", 60), ("XVE_THREADS_OCCUPANCY_ALL", 160)]:
        assert isclose(weighted(rows, name), 12_300 * percent, rel_tol=1e-6)
    (marker,) = [row for row in rows if row["StreamMarker"]]
    assert (marker["StreamMarker"], marker["GpuTime"]) == (77, 0)
    assert 100 <= total(rows[: rows.index(marker)], "GPGPU_THREADGROUP_COUNT") < 103
    starts = [row["QueryBeginTime"] for row in rows if row is not marker]
    assert all(abs(later - earlier - 100_000) < 100 for earlier, later in zip(starts, starts[1:]))
    highest = rig.rows(group, raw, zet.zet_metric_group_calculation_type_v.MAX_METRIC_VALUES)
    assert {row["XVE_ACTIVE"] for row in highest} == {100} and total(highest, READ) == total(rows, READ)


@scene("kernel=50000000")
def kernels_that_overlap_are_busy_once(rig):
    group, other, kernel = rig.group(), rig.new_list(rig.device), rig.kernel()
    rig.activate(group)
    streamer = rig.streamer(group, 1_000_000)
    rig.launch(kernel)
    rig.launch(kernel, on=other)
    rig.finish()
    rig.finish(other, then=0.002)
    rows, starts = rig.rows(group, rig.drain(streamer)), [op["start_ns"] for op in rig.ops()]
    assert isclose(weighted(rows, "GpuBusy"), 50e6 + min(50e6, max(starts) - min(starts)), rel_tol=1e-6)
    assert max(row["XVE_ACTIVE"] for row in rows) <= 100


@scene()
def a_streamer_rounds_its_period_notifies_and_gives_whole_reports(rig):
    group, event = rig.group(), rig.event()
    rig.activate(group)
    rig.streamer(group, event=rig.event(flags=0), gives=R.ERROR_INVALID_SYNCHRONIZATION_OBJECT)
    request = zet.zet_metric_streamer_desc_t(notifyEveryNReports=5, samplingPeriod=1_234_567)
    streamer = zet.zet_metric_streamer_handle_t()
    rig.zetMetricStreamerOpen(rig.context, rig.device, group, byref(request), event, byref(streamer))
    assert request.samplingPeriod == 1_230_000
    rig.zeEventHostSynchronize(event, FOREVER)
    two = rig.read(rig.zetMetricStreamerReadData, streamer, 2)
    assert [row["GpuTime"] for row in rig.rows(group, two)] == [1_230_000] * 2
    size = c_size_t(len(two) - 1)
    rig.zetMetricStreamerReadData(streamer, 99, size, (c_uint8 * len(two))())
    assert size.value == len(two) / 2
    for raw, kind, result in [
        (two[1:], 0, R.ERROR_INVALID_SIZE),
        (b"\xff" * len(two), 0, R.ERROR_INVALID_ARGUMENT),
        (two, 2, R.ERROR_INVALID_ENUMERATION),
    ]:
        rig.zetMetricGroupCalculateMetricValues(
            group, kind, len(raw), as_raw(raw), c_uint32(), None, gives=result
        )


@scene("buffer=4,kernel=2000000")
def overflow_shows_in_the_read_or_for_stalls_in_the_calculation(rig):
    basic, stalls = rig.group(), rig.group("EuStallSampling")
    rig.activate(basic, stalls)
    first, second = rig.streamer(basic), rig.streamer(stalls)
    rig.launch(rig.kernel())
    rig.finish(then=0.001)
    assert len(rig.rows(basic, rig.drain(first, gives=R.WARNING_DROPPED_DATA))) == 4
    assert total(rig.rows(stalls, rig.drain(second), gives=R.WARNING_DROPPED_DATA), "Active") == 4 * 60


@scene("kernel=10000000,stall=25")
def stall_samples_fall_in_the_kernels_code(rig):
    group = rig.group("EuStallSampling")
    rig.activate(group)
    module = rig.module(Path(os.environ["KERNELS"]).read_bytes())
    streamer, kernel = rig.streamer(group), rig.kernel(module=module)
    rig.launch(kernel)
    rig.finish(then=0.001)
    rows = rig.rows(group, rig.drain(streamer))
    assert next(iter(rows[0])) == "IP" and (total(rows, "Active"), total(rows, "SbidStall")) == (6000, 2500)
    start, size = rig.address_of(kernel) % 2**32, int(os.environ["WORK_BYTES"])
    assert start > rig.address_of(rig.kernel("before", module)) % 2**32
    assert [row["IP"] << 3 for row in rows] == [at for at in range(start, start + size) if at % 8 == 0]


@scene("kernel=300000")
def a_query_counts_what_lies_between_its_commands(rig):
    group, kernel = rig.group(sampling=EVENT), rig.kernel()
    pool = rig.pool(group)
    query = rig.query(pool)
    for taken_or_beyond in (0, 2):
        rig.query(pool, taken_or_beyond, gives=R.ERROR_INVALID_ARGUMENT)
    rig.zetCommandListAppendMetricQueryBegin(rig.list, query, gives=R.NOT_READY)
    rig.activate(group)
    rig.launch(kernel, groups=1000)
    (row,) = rig.rows(group, rig.measure(query, lambda: (rig.launch(kernel, groups=7), rig.copy(1000))))
    assert (row[READ], row[WRITE], row["GPGPU_THREADGROUP_COUNT"]) == (448 * 8 + 1000, 448 * 4 + 1000, 7)
    assert isclose(weighted([row], "XVE_ACTIVE"), 180_000, rel_tol=1e-6)
    rig.zetMetricQueryReset(query)
    rig.read(rig.zetMetricQueryGetData, query, gives=R.NOT_READY)
    rig.zetCommandListAppendMetricMemoryBarrier(rig.list)
    rig.finish()
    assert [op["kind"] for op in rig.ops()] == ["kernel", "kernel", "copy", "barrier"]
    rig.zetMetricQueryPoolDestroy(pool, gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    rig.zetMetricQueryDestroy(query)
    rig.zetMetricQueryDestroy(rig.query(pool))
    rig.zetMetricQueryPoolDestroy(pool)
    rig.query(pool, gives=R.ERROR_INVALID_ARGUMENT)


@scene()
def an_execution_query_skips_the_work(rig):
    group = rig.group(sampling=EVENT)
    rig.activate(group)
    query = rig.query(rig.pool(group, zet.zet_metric_query_pool_type_v.EXECUTION))
    rig.measure(query, lambda: rig.launch(rig.kernel("skipped")))
    rig.launch(rig.kernel("run"))
    rig.finish()
    assert [op["name"] for op in rig.ops()] == ["run"]


@scene("tiles=2")
def each_tile_is_a_set(rig):
    tile = rig.listed(rig.zeDeviceGetSubDevices, zet.zet_device_handle_t, rig.device)[1]
    group, own, on_tile = rig.group(), rig.group(device=tile), rig.new_list(tile)
    rig.activate(own, gives=R.ERROR_INVALID_ARGUMENT)
    rig.activate(group)
    rig.activate(own, device=tile)
    streamer = rig.streamer(group)
    rig.streamer(own, device=tile, gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    rig.launch(rig.kernel(), groups=101)
    rig.launch(rig.kernel(), groups=7, on=on_tile)
    rig.finish()
    rig.finish(on_tile, then=0.001)
    raw = rig.drain(streamer)
    assert [total(rows, "GPGPU_THREADGROUP_COUNT") for rows in rig.rows_by_tile(group, raw)] == [51, 57]
    arguments = group, 0, len(raw), as_raw(raw), c_uint32(), None
    rig.zetMetricGroupCalculateMetricValues(*arguments, gives=R.ERROR_INVALID_ARGUMENT)


@scene("offset=5000000000", since=5)
def global_timestamps_place_reports_on_the_hosts_clock(rig):
    group = rig.group(sampling=EVENT)
    rig.activate(group)
    query, kernel = rig.query(rig.pool(group)), rig.kernel()
    host, device, metric = c_uint64(), c_uint64(), c_uint64()
    rig.zetMetricGroupGetGlobalTimestampsExp(group, False, device, metric)
    assert device.value == metric.value > 5_000_000_000
    before = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
    rig.zetMetricGroupGetGlobalTimestampsExp(group, True, host, metric)
    assert before <= host.value <= time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
    (row,) = rig.rows(group, rig.measure(query, lambda: rig.launch(kernel)))
    rig.zetMetricGroupGetGlobalTimestampsExp(group, False, device, c_uint64())
    assert metric.value <= row["QueryBeginTime"] * HERTZ / 1e9 <= device.value


@scene("fault=no_metrics")
def a_device_may_have_no_metrics(rig):
    assert rig.groups() == []


def refuses_collection(rig, result):
    rig.activate(rig.group())
    rig.streamer(rig.group(), gives=result)
    rig.pool(rig.group(sampling=EVENT), gives=result)


@scene("fault=no_permission")
def permission_may_be_missing(rig):
    refuses_collection(rig, R.ERROR_INSUFFICIENT_PERMISSIONS)


@scene("fault=busy")
def the_counters_may_be_busy(rig):
    refuses_collection(rig, R.ERROR_HANDLE_OBJECT_IN_USE)
