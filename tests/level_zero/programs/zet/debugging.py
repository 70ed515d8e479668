"""Debug info, profile info and debug sessions."""

import ctypes
import os
import struct
import time
from ctypes import c_uint32, c_uint64
from pathlib import Path

from lanescope import zet
from rig import FOREVER, R, scene

DEBUGGING = {"ZET_ENABLE_PROGRAM_DEBUGGING": "1"}
KIND, SPACE = zet.zet_debug_event_type_v, zet.zet_debug_memory_space_type_v
ALL, FIRST = zet.ze_device_thread_t(*[2**32 - 1] * 4), zet.ze_device_thread_t()
GENERAL, CONTROL, BASES = 1, 6, 11


def elf():
    return Path(os.environ["KERNELS"]).read_bytes()


def place(thread):
    return struct.unpack("4I", thread)


def attach(rig, device=None, **expected):
    arguments = device or rig.device, zet.zet_debug_config_t(os.getpid())
    return rig.made(rig.zetDebugAttach, *arguments, kind=zet.zet_debug_session_handle_t, **expected)


def can_attach(rig):
    return rig.made(rig.zetDeviceGetDebugProperties, rig.device, kind=zet.zet_device_debug_properties_t).flags


class Debugger:
    def __init__(self, rig):
        self.rig, self.session = rig, attach(rig)

    def next(self, timeout_ms=60_000, **expected):
        rig = self.rig
        return rig.made(
            rig.zetDebugReadEvent, self.session, timeout_ms, kind=zet.zet_debug_event_t, **expected
        )

    def expect(self, *kinds):
        events = [self.next() for _ in kinds]
        assert [event.type for event in events] == list(kinds)
        return events[-1]

    def read(self, thread, space, address, size, **expected):
        room, where = (
            ctypes.create_string_buffer(size),
            zet.zet_debug_memory_space_desc_t(type=space, address=address),
        )
        self.rig.zetDebugReadMemory(self.session, thread, where, size, room, **expected)
        return room.raw

    def write(self, thread, space, address, data, **expected):
        where = zet.zet_debug_memory_space_desc_t(type=space, address=address)
        self.rig.zetDebugWriteMemory(self.session, thread, where, len(data), data, **expected)

    def register(self, thread, kind, number, size, **expected):
        room = ctypes.create_string_buffer(size)
        self.rig.zetDebugReadRegisters(self.session, thread, kind, number, 1, room, **expected)
        return room.raw

    def cause_and_address(self, thread):
        _, cause, offset, _ = struct.unpack("4I", self.register(thread, CONTROL, 0, 16))
        return cause, offset + int.from_bytes(self.register(thread, BASES, 4, 8), "little")

    def stop_first_thread(self):
        """Asks until a kernel has started."""
        while True:
            self.rig.zetDebugInterrupt(self.session, FIRST)
            if self.next().type == KIND.THREAD_STOPPED:
                return
            time.sleep(0.001)


@scene(env={})
def a_module_gives_its_debug_info_and_a_kernel_its_profile_flags(rig):
    assert rig.read(rig.zetModuleGetDebugInfo, rig.module(elf()), 0) == elf()
    assert rig.read(rig.zetModuleGetDebugInfo, rig.module(), 0) == b""
    rig.zetModuleGetDebugInfo(rig.module(), 1, ctypes.c_size_t(), None, gives=R.ERROR_INVALID_ENUMERATION)
    for options, flags in [(b"-g", 0), (b"-g -zet-profile-flags 0x3 -O2", 3)]:
        kernel = rig.kernel(module=rig.module(options=options))
        assert rig.made(rig.zetKernelGetProfileInfo, kernel, kind=zet.zet_profile_properties_t).flags == flags
    rig.module(options=b"-zet-profile-flags", gives=R.ERROR_MODULE_BUILD_FAILURE)


@scene("debug_info=ctni", env={})
def debug_info_may_come_in_a_container(rig):
    info, size = rig.read(rig.zetModuleGetDebugInfo, rig.module(elf()), 0), len(elf())
    entries = [struct.pack("3I8s", 8, size, 0, name) + elf() for name in (b"before", b"work")]
    assert info == struct.pack("4s20xI", b"CTNI", 2) + b"".join(entries)
    assert rig.read(rig.zetModuleGetDebugInfo, rig.module(info), 0) == info


@scene(env={})
def debugging_needs_its_variable(rig):
    assert not can_attach(rig)
    attach(rig, gives=R.ERROR_UNSUPPORTED_FEATURE)


@scene("fault=no_debugger", DEBUGGING)
def a_device_may_have_no_debugger(rig):
    debugging_needs_its_variable(rig)


@scene("fault=no_permission", DEBUGGING)
def attaching_may_be_denied(rig):
    attach(rig, gives=R.ERROR_INSUFFICIENT_PERMISSIONS)


@scene("tiles=2", DEBUGGING)
def a_device_has_one_debugger(rig):
    assert can_attach(rig) == zet.zet_device_debug_property_flags_v.ATTACH
    tiles = rig.listed(rig.zeDeviceGetSubDevices, zet.zet_device_handle_t, rig.device)
    sessions = [attach(rig, tile) for tile in tiles]
    for session in sessions:
        attach(rig, gives=R.ERROR_NOT_AVAILABLE)
        rig.zetDebugDetach(session)
    attach(rig)


@scene(env=DEBUGGING)
def a_kernel_waits_until_its_module_is_acknowledged(rig):
    rig.module()
    debugger, done = Debugger(rig), rig.event()
    assert not debugger.expect(KIND.PROCESS_ENTRY, KIND.MODULE_LOAD).flags
    debugger.next(1, gives=R.NOT_READY)
    module = rig.module(elf())
    kernel, loaded = rig.kernel(module=module), debugger.expect(KIND.MODULE_LOAD)
    assert loaded.flags == zet.zet_debug_event_flags_v.NEED_ACK
    file = loaded.info.module
    assert debugger.read(ALL, SPACE.ELF, file.moduleBegin, file.moduleEnd - file.moduleBegin) == elf()
    assert file.load < rig.address_of(kernel) < file.load + len(elf())
    rig.launch(kernel, signal=done)
    rig.zeEventHostSynchronize(done, c_uint64(20_000_000), gives=R.NOT_READY)
    rig.zetDebugAcknowledgeEvent(debugger.session, loaded)
    rig.zeEventHostSynchronize(done, FOREVER)
    rig.zetDebugAcknowledgeEvent(debugger.session, loaded, gives=R.ERROR_INVALID_ARGUMENT)
    rig.zeKernelDestroy(kernel)
    rig.zeModuleDestroy(module)
    rig.zeCommandListDestroy(rig.list)
    assert debugger.expect(KIND.MODULE_UNLOAD).info.module.load == file.load
    debugger.expect(KIND.PROCESS_EXIT)


@scene("hang=work", DEBUGGING)
def threads_are_interrupted_and_resumed(rig):
    kernel = rig.kernel()
    debugger = Debugger(rig)
    debugger.expect(KIND.PROCESS_ENTRY, KIND.MODULE_LOAD)
    rig.zetDebugInterrupt(debugger.session, ALL)
    debugger.expect(KIND.THREAD_UNAVAILABLE)
    rig.launch(kernel, groups=3)
    debugger.stop_first_thread()
    rig.zetDebugInterrupt(debugger.session, FIRST, gives=R.ERROR_NOT_AVAILABLE)
    rig.zetDebugInterrupt(debugger.session, zet.ze_device_thread_t(slice=2), gives=R.ERROR_INVALID_ARGUMENT)
    rig.zetDebugInterrupt(debugger.session, ALL)
    stopped = [place(debugger.expect(KIND.THREAD_STOPPED).info.thread.thread) for _ in range(3)]
    assert stopped == [(0, 0, 0, 1), (0, 0, 0, 2), place(ALL)]
    assert debugger.cause_and_address(FIRST) == (1 << 30, rig.address_of(kernel))
    rig.zetDebugResume(debugger.session, ALL)
    debugger.register(FIRST, GENERAL, 0, 32, gives=R.ERROR_NOT_AVAILABLE)
    rig.zetDebugResume(debugger.session, FIRST, gives=R.ERROR_NOT_AVAILABLE)


def stopped_in_kernel(rig):
    kernel = rig.kernel(module=rig.module(elf()))
    debugger = Debugger(rig)
    debugger.expect(KIND.PROCESS_ENTRY, KIND.MODULE_LOAD)
    rig.launch(kernel)
    debugger.stop_first_thread()
    return debugger, kernel


@scene("hang=work", DEBUGGING)
def memory_and_registers_are_read_and_written(rig):
    (debugger, kernel), memory = stopped_in_kernel(rig), rig.memory(16).value
    debugger.write(FIRST, SPACE.DEFAULT, memory + 4, b"seen")
    assert ctypes.string_at(memory, 8) == debugger.read(ALL, SPACE.DEFAULT, memory, 8) == b"\0\0\0\0seen"
    debugger.read(ALL, SPACE.DEFAULT, memory, 17, gives=R.ERROR_INVALID_ARGUMENT)
    debugger.read(zet.ze_device_thread_t(eu=1), SPACE.DEFAULT, memory, 1, gives=R.ERROR_NOT_AVAILABLE)
    code = debugger.read(ALL, SPACE.DEFAULT, rig.address_of(kernel), 16)
    assert any(code) and code in elf()
    debugger.write(FIRST, SPACE.SLM, 65_530, b"local")
    assert debugger.read(FIRST, SPACE.SLM, 65_529, 7) == b"\0local\0"
    debugger.read(FIRST, SPACE.SLM, 65_530, 7, gives=R.ERROR_INVALID_ARGUMENT)
    debugger.read(ALL, SPACE.SLM, 0, 1, gives=R.ERROR_NOT_AVAILABLE)

    sets = rig.listed(rig.zetDebugGetRegisterSetProperties, zet.zet_debug_regset_properties_t, rig.device)
    shapes = {it.type: (it.count, it.byteSize, it.generalFlags) for it in sets}
    assert (shapes[GENERAL], shapes[BASES]) == ((128, 32, 3), (9, 8, 1))
    rig.zetDebugWriteRegisters(debugger.session, FIRST, GENERAL, 5, 1, bytes(range(32)))
    assert [debugger.register(FIRST, GENERAL, at, 32) for at in (5, 6)] == [bytes(range(32)), b"\6" * 32]
    for kind, start, count in [(GENERAL, 127, 2), (BASES, 0, 1), (99, 0, 1)]:
        arguments = debugger.session, FIRST, kind, start, count, bytes(64)
        rig.zetDebugWriteRegisters(*arguments, gives=R.ERROR_INVALID_ARGUMENT)


@scene("hang=work", DEBUGGING, since=5)
def only_a_stopped_thread_describes_its_registers(rig):
    session, function = stopped_in_kernel(rig)[0].session, rig.zetDebugGetThreadRegisterSetProperties
    sets = rig.listed(function, zet.zet_debug_regset_properties_t, session, FIRST)
    assert [it.type for it in sets] == [1, 4, 5, 6, 11]
    function(session, ALL, c_uint32(), None, gives=R.ERROR_INVALID_ARGUMENT)
    function(session, zet.ze_device_thread_t(eu=1), c_uint32(), None, gives=R.ERROR_NOT_AVAILABLE)


@scene("kernel=1000000000", DEBUGGING)
def a_stopped_thread_holds_its_kernel(rig):
    debugger, _ = stopped_in_kernel(rig)
    time.sleep(1.05)
    assert rig.ops() == []
    resumed_ns = time.monotonic_ns()
    rig.zetDebugResume(debugger.session, FIRST)
    rig.finish()
    assert rig.ops()[0]["end_ns"] >= resumed_ns


def trap(rig):
    kernel, done = rig.kernel(), rig.event()
    debugger = Debugger(rig)
    rig.launch(kernel, signal=done)
    debugger.expect(KIND.PROCESS_ENTRY, KIND.MODULE_LOAD)
    thread = debugger.expect(KIND.THREAD_STOPPED).info.thread.thread
    cause, address = debugger.cause_and_address(thread)
    assert (place(thread), address) == ((0, 1, 2, 3), rig.address_of(kernel) + 128)
    rig.zeEventQueryStatus(done, gives=R.NOT_READY)
    rig.zetDebugResume(debugger.session, thread)
    rig.zeEventHostSynchronize(done, FOREVER, gives=R.ERROR_DEVICE_LOST)
    debugger.next(FOREVER.value, gives=R.ERROR_DEVICE_LOST)
    return cause


@scene("page_fault=work", DEBUGGING)
def a_page_fault_stops_a_thread_and_then_loses_the_device(rig):
    assert trap(rig) == 1 << 16


@scene("stray_access=work,fault_address=0x12345678", DEBUGGING)
def a_stray_access_has_an_address_and_stops_no_thread(rig):
    kernel, done = rig.kernel(), rig.event()
    debugger = Debugger(rig)
    rig.launch(kernel, signal=done)
    fault = debugger.expect(KIND.PROCESS_ENTRY, KIND.MODULE_LOAD, KIND.PAGE_FAULT).info.page_fault
    rig.zeEventHostSynchronize(done, FOREVER, gives=R.ERROR_DEVICE_LOST)
    assert (fault.address, 0x12345678 & fault.mask) == (0x12345000, 0x12345000)
    assert fault.reason == zet.zet_debug_page_fault_reason_v.MAPPING_ERROR


@scene("exception=work", DEBUGGING)
def an_exception_stops_a_thread(rig):
    assert trap(rig) == 1 << 29


@scene("page_fault=work", env={})
def a_page_fault_with_no_debugger_loses_the_device(rig):
    done = rig.event()
    rig.launch(rig.kernel("sound"))
    rig.launch(rig.kernel(), signal=done)
    rig.zeEventHostSynchronize(done, FOREVER, gives=R.ERROR_DEVICE_LOST)
    assert [op["name"] for op in rig.ops()] == ["sound"]
