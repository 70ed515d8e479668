"""A device with a context and an immediate list, for scenes that drive `lanescope.zet` on the simulator."""

import ctypes
import json
import os
import re
import struct
import time
from ctypes import byref, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path

from lanescope import zet

R = zet.ze_result_v
EVENT, TIME, TRACER = zet.zet_metric_group_sampling_type_flags_v
HERTZ = 12_000_048
FOREVER = c_uint64(2**64 - 1)
METRICS = {"ZET_ENABLE_METRICS": "1"}
SCENES = {}


def scene(settings="", env=METRICS, since=0):
    """Names a function for a process of its own. `since` is the minor version of the API that it needs."""

    def register(function):
        SCENES[function.__name__] = function
        function.settings, function.env, function.since = settings, env, since
        return function

    return register


def descriptor(kind, layout="", *values):
    return struct.pack(f"IP{layout}0P", kind, 0, *values)


def as_raw(data):
    return (c_uint8 * len(data)).from_buffer_copy(data)


def total(rows, name):
    return sum(row[name] for row in rows)


class Rig:
    """`rig.zeX(...)` and `rig.zetX(...)` call a function and check its result."""

    def __init__(self):
        self.ddi, self.succeeded = zet.ZET_DDI(), set()
        self.zeInit(0)
        (self.driver,) = self.listed(self.zeDriverGet, zet.zet_driver_handle_t)
        self.device = self.listed(self.zeDeviceGet, zet.zet_device_handle_t, self.driver)[0]
        self.context = self.made(self.zeContextCreate, self.driver, descriptor(0xD))
        self.list = self.new_list(self.device)

    def __getattr__(self, name):
        function = getattr(self.ddi if name.startswith("zet") else self.ddi.library, name)

        def call(*arguments, gives=R.SUCCESS):
            result = zet.ze_result_t(int(function(*arguments)))
            assert result == gives, f"{name} gave {result}"
            if result == R.SUCCESS:
                self.succeeded.add(name)

        return call

    def made(self, function, *arguments, kind=c_void_p, **options):
        result = kind()
        function(*arguments, byref(result), **options)
        return result

    def listed(self, function, kind, *arguments, size=c_uint32, **options):
        count = size()
        function(*arguments, byref(count), None)
        items = (kind * count.value)()
        function(*arguments, byref(count), items, **options)
        return items[: count.value]

    def read(self, function, *arguments, **options):
        return bytes(self.listed(function, c_uint8, *arguments, size=c_size_t, **options))

    def new_list(self, device):
        queue = descriptor(0xE, "5I", 0, 0, 0, 2, 0)
        return self.made(self.zeCommandListCreateImmediate, self.context, device, queue)

    def event(self, flags=1):
        pool = self.made(self.zeEventPoolCreate, self.context, descriptor(0x10, "2I", flags, 1), 0, None)
        return self.made(self.zeEventCreate, pool, descriptor(0x11, "3I", 0, 0, 0))

    def memory(self, size):
        request = descriptor(0x16, "I", 0)
        return self.made(self.zeMemAllocHost, self.context, request, c_size_t(size), c_size_t(0))

    def module(self, code=b"any bytes", options=b"", **expected):
        code, options, module = as_raw(code), as_raw(options + b"\0"), c_void_p()
        request = descriptor(0x1B, "INPPP", 1, len(code), *map(ctypes.addressof, (code, options)), 0)
        self.zeModuleCreate(self.context, self.device, request, byref(module), None, **expected)
        return module

    def kernel(self, name="work", module=None):
        name = ctypes.create_string_buffer(name.encode())
        request = descriptor(0x1D, "IP", 0, ctypes.addressof(name))
        kernel = self.made(self.zeKernelCreate, module or self.module(), request)
        self.zeKernelSetGroupSize(kernel, 64, 1, 1)
        return kernel

    def address_of(self, kernel):
        found = self.made(self.zeDriverGetExtensionFunctionAddress, self.driver, b"zexKernelGetBaseAddress")
        function = ctypes.CFUNCTYPE(c_uint32, c_void_p, c_void_p)(found.value)
        return self.made(function, kernel, kind=c_uint64).value

    def launch(self, kernel, groups=100, on=None, signal=None):
        """Of 64 items each."""
        grid = struct.pack("3I", groups, 1, 1)
        self.zeCommandListAppendLaunchKernel(on or self.list, kernel, grid, signal, 0, None)

    def copy(self, size):
        to, source = self.memory(size), self.memory(size)
        self.zeCommandListAppendMemoryCopy(self.list, to, source, c_size_t(size), None, 0, None)

    def finish(self, on=None, then=0.0, **expected):
        """Waits for a list, and `then` some seconds for the last period to end."""
        event = self.event()
        self.zeCommandListAppendSignalEvent(on or self.list, event)
        self.zeEventHostSynchronize(event, FOREVER, **expected)
        time.sleep(then)

    def ops(self):
        log = Path(re.match("log=([^,]*)", os.environ["ZE_SIM"])[1])
        return [json.loads(line) for line in log.read_text().splitlines()]

    def groups(self, device=None):
        return self.listed(self.zetMetricGroupGet, zet.zet_metric_group_handle_t, device or self.device)

    def describe(self, group):
        return self.made(self.zetMetricGroupGetProperties, group, kind=zet.zet_metric_group_properties_t)

    def group(self, name="ComputeBasic", sampling=TIME, device=None):
        described = ((group, self.describe(group)) for group in self.groups(device))
        return next(
            group for group, it in described if it.name.decode() == name and it.samplingType & sampling
        )

    def metrics(self, group):
        return self.listed(self.zetMetricGet, zet.zet_metric_handle_t, group)

    def describe_metric(self, metric):
        return self.made(self.zetMetricGetProperties, metric, kind=zet.zet_metric_properties_t)

    def names(self, metrics):
        return [self.describe_metric(metric).name.decode() for metric in metrics]

    def activate(self, *groups, device=None, **expected):
        handles = (zet.zet_metric_group_handle_t * len(groups))(*groups) if groups else None
        self.zetContextActivateMetricGroups(
            self.context, device or self.device, len(groups), handles, **expected
        )

    def streamer(self, group, period=100_000, event=None, device=None, **expected):
        request = zet.zet_metric_streamer_desc_t(notifyEveryNReports=3, samplingPeriod=period)
        arguments = self.context, device or self.device, group, request, event
        return self.made(
            self.zetMetricStreamerOpen, *arguments, kind=zet.zet_metric_streamer_handle_t, **expected
        )

    def pool(self, group, kind=0, **expected):
        arguments = self.context, self.device, group, zet.zet_metric_query_pool_desc_t(type=kind, count=2)
        handle = zet.zet_metric_query_pool_handle_t
        return self.made(self.zetMetricQueryPoolCreate, *arguments, kind=handle, **expected)

    def query(self, pool, index=0, **expected):
        return self.made(
            self.zetMetricQueryCreate, pool, index, kind=zet.zet_metric_query_handle_t, **expected
        )

    def measure(self, query, work):
        self.zetCommandListAppendMetricQueryBegin(self.list, query)
        work()
        event = self.event()
        self.zetCommandListAppendMetricQueryEnd(self.list, query, event, 0, None)
        self.zeEventHostSynchronize(event, FOREVER)
        return self.read(self.zetMetricQueryGetData, query)

    def drain(self, streamer, **expected):
        return self.read(self.zetMetricStreamerReadData, streamer, 2**32 - 1, **expected)

    def as_rows(self, names, values):
        numbers = [getattr(it.value, ["ui32", "ui64", "fp32", "fp64"][it.type]) for it in values]
        return [dict(zip(names, row)) for row in zip(*[iter(numbers)] * len(names))]

    def rows(self, group, raw, kind=0, **expected):
        calculate, arguments = self.zetMetricGroupCalculateMetricValues, (group, kind, len(raw), as_raw(raw))
        values = self.listed(calculate, zet.zet_typed_value_t, *arguments, **expected)
        return self.as_rows(self.names(self.metrics(group)), values)

    def sets(self, group, function, *arguments):
        set_count, count = c_uint32(), c_uint32()
        function(*arguments, set_count, count, None, None)
        sizes, values = (c_uint32 * set_count.value)(), (zet.zet_typed_value_t * count.value)()
        function(*arguments, set_count, count, sizes, values)
        assert sum(sizes) == count.value
        names = self.names(self.metrics(group))
        return [self.as_rows(names, values[sum(sizes[:at]) :][:size]) for at, size in enumerate(sizes)]

    def rows_by_tile(self, group, raw):
        return self.sets(
            group, self.zetMetricGroupCalculateMultipleMetricValuesExp, group, 0, len(raw), as_raw(raw)
        )
