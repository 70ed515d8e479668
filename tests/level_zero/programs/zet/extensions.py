"""The experimental parts: enabling, exporting, programmables, metric tracers and the API tracer."""

import ctypes
from ctypes import addressof, c_size_t, c_uint32, c_void_p

from lanescope import zet
from rig import EVENT, FOREVER, HERTZ, TIME, TRACER, R, as_raw, scene, total

STYPE = zet.zet_structure_type_v


@scene("tiles=2", env={}, since=13)
def metrics_are_enabled_at_run_time(rig):
    tile = rig.listed(rig.zeDeviceGetSubDevices, zet.zet_device_handle_t, rig.device)[0]
    rig.zetMetricGroupGet(rig.device, c_uint32(), None, gives=R.ERROR_UNINITIALIZED)
    rig.zetDeviceEnableMetricsExp(rig.device)
    rig.activate(rig.group(device=tile), device=tile)
    rig.zetDeviceDisableMetricsExp(rig.device, gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    rig.activate(device=tile)
    rig.zetDeviceDisableMetricsExp(rig.device)
    rig.zetMetricGroupGet(tile, c_uint32(), None, gives=R.ERROR_UNINITIALIZED)


@scene()
def a_groups_properties_fill_a_chain(rig):
    source = zet.zet_metric_source_id_exp_t(STYPE.METRIC_SOURCE_ID_EXP)
    kind = zet.zet_metric_group_type_exp_t(STYPE.METRIC_GROUP_TYPE_EXP, addressof(source))
    clock = zet.zet_metric_global_timestamps_resolution_exp_t(
        STYPE.METRIC_GLOBAL_TIMESTAMPS_RESOLUTION_EXP, addressof(kind)
    )
    rig.zetMetricGroupGetProperties(rig.group(), zet.zet_metric_group_properties_t(pNext=addressof(clock)))
    assert (clock.timerResolution, clock.timestampValidBits, source.sourceId) == (HERTZ, 36, 1)
    assert kind.type == zet.zet_metric_group_type_exp_flags_v.MARKER


@scene(since=10)
def groups_are_sorted_into_concurrent_sets(rig):
    groups = [rig.group(name) for name in ["ComputeBasic", "MemoryProfile", "EuStallSampling"]]
    handles, count, sizes = (zet.zet_metric_group_handle_t * 3)(*groups), c_uint32(), (c_uint32 * 2)()
    rig.zetDeviceGetConcurrentMetricGroupsExp(rig.device, 3, handles, None, count)
    assert count.value == 2
    rig.zetDeviceGetConcurrentMetricGroupsExp(rig.device, 3, handles, sizes, count)
    assert list(sizes) == [2, 1]
    assert [rig.describe(it).name for it in handles] == [
        b"ComputeBasic",
        b"EuStallSampling",
        b"MemoryProfile",
    ]


@scene("tiles=2", since=6)
def exported_data_gives_the_same_values(rig):
    group = rig.group()
    rig.activate(group)
    streamer = rig.streamer(group)
    rig.launch(rig.kernel())
    rig.finish(then=0.001)
    raw = rig.drain(streamer)
    exported = rig.read(rig.zetMetricGroupGetExportDataExp, group, as_raw(raw), len(raw))
    expected, calculate = rig.rows_by_tile(group, raw), rig.zetMetricGroupCalculateMetricExportDataExp
    assert [total(rows, "GPGPU_THREADGROUP_COUNT") for rows in expected] == [50, 50]
    for skipped in (0, 2):
        request = zet.zet_metric_calculate_exp_desc_t(rawReportSkipCount=skipped)
        found = rig.sets(group, calculate, rig.driver, 0, len(exported), as_raw(exported), request)
        assert found == [rows[skipped:] for rows in expected]
    outputs = c_uint32(), c_uint32(), None, None
    calculate(rig.driver, 0, len(raw), as_raw(raw), request, *outputs, gives=R.ERROR_INVALID_ARGUMENT)


def programmables(rig):
    return rig.listed(rig.zetMetricProgrammableGetExp, zet.zet_metric_programmable_exp_handle_t, rig.device)


def program(rig, programmable, name, *numbers, old_way=False, **expected):
    values = (zet.zet_metric_programmable_param_value_exp_t * len(numbers))()
    for value, number in zip(values, numbers):
        value.value.ui64 = number
    function = rig.zetMetricCreateFromProgrammableExp if old_way else rig.zetMetricCreateFromProgrammableExp2
    given = (values, len(values)) if old_way else (len(values), values)
    arguments = programmable, *given, name.encode(), b"made by a test", c_uint32(1)
    return rig.made(function, *arguments, kind=zet.zet_metric_handle_t, **expected)


@scene(since=9)
def programmables_describe_their_parameters(rig):
    memory, groups = programmables(rig)
    kind = zet.zet_metric_programmable_exp_properties_t
    properties = rig.made(rig.zetMetricProgrammableGetPropertiesExp, memory, kind=kind)
    assert (properties.name, properties.parameterCount) == (b"MemoryBytes", 2)
    infos = (zet.zet_metric_programmable_param_info_exp_t * 2)()
    rig.zetMetricProgrammableGetParamInfoExp(memory, c_uint32(2), infos)
    assert [(it.name, it.valueInfoCount) for it in infos] == [(b"Direction", 2), (b"Rate", 2)]
    values = (zet.zet_metric_programmable_param_value_info_exp_t * 2)()
    rig.zetMetricProgrammableGetParamValueInfoExp(memory, 0, c_uint32(2), values)
    assert [(it.valueInfo.ui32, it.description) for it in values] == [(0, b"read"), (1, b"written")]
    rig.zetMetricProgrammableGetParamValueInfoExp(groups, 0, c_uint32(1), values)
    assert (values[0].valueInfo.ui64Range.ui64Min, values[0].valueInfo.ui64Range.ui64Max) == (1, 1024)
    rig.zetMetricProgrammableGetParamValueInfoExp(
        groups, 1, c_uint32(1), values, gives=R.ERROR_INVALID_ARGUMENT
    )


@scene(since=11)
def a_user_makes_a_group_and_collects_it(rig):
    memory, groups = programmables(rig)
    program(rig, groups, "beyond", 1025, gives=R.ERROR_INVALID_ARGUMENT)
    read, written = program(rig, memory, "read"), program(rig, memory, "written", 1, old_way=True)
    eighths = program(rig, groups, "eighths", 8)
    handle = zet.zet_metric_group_handle_t
    group = rig.made(rig.zetMetricGroupCreateExp, rig.device, b"Mine", b"", EVENT, kind=handle)
    for metric in (read, written, eighths, eighths):
        rig.zetMetricGroupAddMetricExp(group, metric, None, None)
    reason, predefined = ctypes.create_string_buffer(100), rig.metrics(rig.group())[0]
    rig.zetMetricGroupAddMetricExp(group, predefined, c_size_t(100), reason, gives=R.ERROR_INVALID_ARGUMENT)
    assert b"predefined" in reason.value
    rig.zetMetricDestroyExp(read, gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    rig.zetMetricGroupRemoveMetricExp(group, read)
    rig.zetMetricGroupRemoveMetricExp(group, read, gives=R.ERROR_INVALID_ARGUMENT)
    rig.zetMetricDestroyExp(read)
    rig.zetMetricGetProperties(read, zet.zet_metric_properties_t(), gives=R.ERROR_INVALID_ARGUMENT)
    rig.activate(group, gives=R.ERROR_INVALID_ARGUMENT)
    rig.zetMetricGroupCloseExp(group)
    rig.activate(group)
    raw = rig.measure(rig.query(rig.pool(group)), lambda: rig.launch(rig.kernel()))
    assert rig.rows(group, raw) == [{"written": 6400 * 4, "eighths": 12.5}]
    rig.zetMetricGroupDestroyExp(group, gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    rig.zetMetricGroupDestroyExp(rig.group(), gives=R.ERROR_INVALID_ARGUMENT)
    rig.activate()
    rig.zetMetricGroupDestroyExp(group)
    rig.activate(group, gives=R.ERROR_INVALID_ARGUMENT)


@scene(since=11)
def metrics_that_do_not_fit_one_group_make_several(rig):
    made = [program(rig, programmables(rig)[1], f"over{number}", number) for number in range(1, 6)]
    function, handle = rig.zetDeviceCreateMetricGroupsFromMetricsExp, zet.zet_metric_group_handle_t
    arguments = rig.device, 5, (zet.zet_metric_handle_t * 5)(*made), b"Pass", b""
    function(*arguments, c_uint32(1), handle(), gives=R.ERROR_INVALID_ARGUMENT)
    first, second = rig.listed(function, handle, *arguments)
    assert (rig.describe(first).name, rig.describe(first).metricCount) == (b"Pass0", 4)
    assert rig.describe(second).samplingType == TIME | EVENT
    rig.activate(second)
    streamer = rig.streamer(second)
    rig.launch(rig.kernel())
    rig.finish(then=0.001)
    assert round(total(rig.rows(second, rig.drain(streamer)), "over5"), 6) == 20


def decode(rig, decoder, raw, metrics, room=0):
    """Gives the entries, their count for each set, and the bytes that were used."""
    size, sets, count = c_size_t(len(raw)), c_uint32(), c_uint32()
    arguments = (
        decoder,
        size,
        as_raw(raw),
        len(metrics),
        (zet.zet_metric_handle_t * len(metrics))(*metrics),
        sets,
    )
    rig.zetMetricTracerDecodeExp(*arguments, None, count, None)
    count.value = room or count.value
    sizes, entries = (c_uint32 * sets.value)(), (zet.zet_metric_entry_exp_t * count.value)()
    rig.zetMetricTracerDecodeExp(*arguments, sizes, count, entries)
    return entries[: count.value], list(sizes), size.value


@scene("tiles=2,kernel=1000000", since=13)
def a_metric_tracer_collects_while_it_is_enabled(rig):
    groups, kernel, event = (
        [rig.group(f"{it}Trace", TRACER) for it in ("Kernel", "Transfer")],
        rig.kernel(),
        rig.event(),
    )
    rig.activate(*groups)
    request = zet.zet_metric_tracer_exp_desc_t(notifyEveryNBytes=1)
    arguments = rig.context, rig.device, 2, (zet.zet_metric_group_handle_t * 2)(*groups), request, event
    tracer = rig.made(rig.zetMetricTracerCreateExp, *arguments, kind=zet.zet_metric_tracer_exp_handle_t)
    rig.launch(kernel, groups=1)
    rig.finish()
    rig.zetMetricTracerReadDataExp(tracer, c_size_t(), None, gives=R.NOT_READY)
    rig.zetMetricTracerEnableExp(tracer, True)
    rig.launch(kernel, groups=2)
    rig.zetCommandListAppendMarkerExp(rig.list, groups[0], 55)
    rig.zetCommandListAppendMarkerExp(rig.list, groups[1], 56, gives=R.ERROR_UNSUPPORTED_FEATURE)
    rig.copy(4096)
    rig.zeEventHostSynchronize(event, FOREVER)
    rig.finish()
    rig.zetMetricTracerDisableExp(tracer, True)
    rig.launch(kernel, groups=3)
    rig.finish()
    raw = rig.read(rig.zetMetricTracerReadDataExp, tracer)
    rig.zetMetricTracerReadDataExp(tracer, c_size_t(), None, gives=R.NOT_READY)

    decoder = rig.made(rig.zetMetricDecoderCreateExp, tracer, kind=zet.zet_metric_decoder_exp_handle_t)
    metrics = rig.listed(rig.zetMetricDecoderGetDecodableMetricsExp, zet.zet_metric_handle_t, decoder)
    names, (entries, sizes, used) = rig.names(metrics), decode(rig, decoder, raw, metrics)
    expected = [("KernelStart", 2), ("KernelEnd", 2), ("Marker", 55), ("Transfer", 4096)]
    assert [(names[it.metricIndex], it.value.ui64) for it in entries] == expected * 2
    assert (sizes, used, [it.subdeviceId for it in entries]) == ([4, 4], len(raw), [0] * 4 + [1] * 4)
    assert abs(entries[1].timeStamp - entries[0].timeStamp - HERTZ / 1000) <= 1
    assert [it.value.ui64 for it in decode(rig, decoder, raw, metrics[3:])[0]] == [4096] * 2
    first, _, used = decode(rig, decoder, raw, metrics, room=3)
    assert (len(first), len(decode(rig, decoder, raw[used:], metrics)[0])) == (3, 5)
    rig.zetMetricDecoderDestroyExp(decoder)
    rig.zetMetricGetProperties(metrics[0], zet.zet_metric_properties_t(), gives=R.ERROR_INVALID_ARGUMENT)
    rig.activate(gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    rig.zetMetricTracerDestroyExp(tracer)
    rig.activate()


@scene(env={})
def the_api_tracer_calls_around_a_function(rig):
    seen, kernel, other = [], rig.kernel(), rig.kernel("swapped in")

    @zet.ze_callback_t
    def swap_kernel(arguments, _, user_data, call_data):
        launched = c_void_p.from_address(arguments[1])
        seen.append(("before", launched.value, user_data))
        launched.value, call_data[0] = other.value, 99

    @zet.ze_callback_t
    def note(_, result, user_data, call_data):
        seen.append(("after", result.value, call_data[0]))

    before, after = zet.zet_core_callbacks_t(), zet.zet_core_callbacks_t()
    before.CommandList.pfnAppendLaunchKernelCb = ctypes.cast(swap_kernel, c_void_p)
    after.CommandList.pfnAppendLaunchKernelCb = after.Kernel.pfnSetGroupSizeCb = ctypes.cast(note, c_void_p)
    request = zet.zet_tracer_exp_desc_t(pUserData=42)
    tracer = rig.made(rig.zetTracerExpCreate, rig.context, request, kind=zet.zet_tracer_exp_handle_t)
    rig.zetTracerExpSetPrologues(tracer, before)
    rig.zetTracerExpSetEpilogues(tracer, after)
    rig.launch(kernel)
    rig.zetTracerExpSetEnabled(tracer, True)
    rig.launch(kernel)
    rig.zeKernelSetGroupSize(kernel, 0, 0, 0, gives=R.ERROR_INVALID_GROUP_SIZE_DIMENSION)
    rig.zetTracerExpDestroy(tracer, gives=R.ERROR_HANDLE_OBJECT_IN_USE)
    rig.zetTracerExpSetEnabled(tracer, False)
    rig.launch(kernel)
    rig.finish()
    failure = R.ERROR_INVALID_GROUP_SIZE_DIMENSION
    assert seen == [("before", kernel.value, 42), ("after", R.SUCCESS, 99), ("after", failure, None)]
    assert [op["name"] for op in rig.ops()] == ["work", "swapped in", "work"]
    rig.zetTracerExpDestroy(tracer)
    rig.zetTracerExpSetEnabled(tracer, True, gives=R.ERROR_INVALID_ARGUMENT)
