//! A debugger's reading and writing of memory and registers.

use std::ffi::c_void;

use lanescope_level_zero::*;

use super::thread::{self, ANY, REGISTER_SETS, Stopped};
use super::{WORLD, session};
use crate::device::{Device, LOCAL_MEMORY_BYTES};
use crate::memory::Context;
use crate::{Result, at, enumerate, implement, lock, objects, require};

/// The debugger's side of a copy.
#[derive(Clone, Copy)]
enum Buffer {
    Into(*mut c_void),
    From(*const c_void),
}

impl Buffer {
    /// # Safety
    /// `device` must lead to this many bytes, which are writable unless they are only read.
    unsafe fn copy(self, device: *mut u8, bytes: usize) -> Result {
        // SAFETY: `device` has this many bytes, and the API makes the debugger vouch for its
        // buffer.
        unsafe {
            match self {
                Self::Into(to) => at(to).map(|_| device.copy_to(to.cast(), bytes)),
                Self::From(from) => at(from).map(|_| device.copy_from(from.cast(), bytes)),
            }
        }
    }

    /// Copies to or from a space of `limit` bytes. `memory` holds its first bytes, and the rest are
    /// zeros.
    fn copy_within(self, memory: &mut Vec<u8>, limit: u64, offset: u64, bytes: usize) -> Result {
        let end = offset.checked_add(bytes as u64).filter(|end| *end <= limit);
        memory.resize(
            memory
                .len()
                .max(end.ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)? as usize),
            0,
        );
        // SAFETY: it has just been made long enough.
        unsafe { self.copy(memory[offset as usize..].as_mut_ptr(), bytes) }
    }
}

fn with_stopped<T>(
    handle: zet_debug_session_handle_t,
    thread: ze_device_thread_t,
    task: impl FnOnce(&mut Stopped) -> Result<T>,
) -> Result<T> {
    let session = session(handle)?;
    let thread = thread::pattern(thread)?;
    require(!thread.contains(&ANY), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
    task(
        lock(&session.state)
            .stopped
            .get_mut(&thread)
            .ok_or(ZE_RESULT_ERROR_NOT_AVAILABLE)?,
    )
}

/// Copies to or from code, a context's allocation or a module's file.
fn access_global(address: u64, bytes: usize, buffer: Buffer) -> Result {
    if let Some((_, code)) = lock(&WORLD)
        .modules
        .iter()
        .find(|(_, code)| code.addresses.contains(&address))
    {
        let std::ops::Range { start, end } = code.addresses;
        return buffer.copy_within(&mut lock(&code.image), end - start, address - start, bytes);
    }
    let pointer = address as *mut u8;
    let block = objects::all::<Context>()
        .iter()
        .find_map(|context| context.block_of(pointer.cast(), bytes).ok()?);
    // SAFETY: the block holds these bytes, and is kept for the copy.
    block.map_or_else(
        || access_file(address, bytes, buffer),
        |_kept| unsafe { buffer.copy(pointer, bytes) },
    )
}

/// Reads the file of a module, at the addresses that its event gives.
fn access_file(address: u64, bytes: usize, buffer: Buffer) -> Result {
    let world = lock(&WORLD);
    let part = world.modules.iter().find_map(|(_, code)| {
        code.file
            .get((address as usize).checked_sub(code.file.as_ptr().addr())?..)?
            .get(..bytes)
    });
    let part = part
        .filter(|_| matches!(buffer, Buffer::Into(_)))
        .ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
    // SAFETY: the part has this many bytes, and is only read.
    unsafe { buffer.copy(part.as_ptr().cast_mut(), bytes) }
}

fn access_memory(
    handle: zet_debug_session_handle_t,
    thread: ze_device_thread_t,
    space: *const zet_debug_memory_space_desc_t,
    bytes: usize,
    buffer: Buffer,
) -> Result {
    let zet_debug_memory_space_desc_t {
        type_: space,
        address,
        ..
    } = *session(handle).and(at(space))?;
    let is_all = thread::pattern(thread)? == [ANY; 4];
    if !is_all {
        with_stopped(handle, thread, |_| Ok(()))?;
    }
    match space {
        ZET_DEBUG_MEMORY_SPACE_TYPE_DEFAULT => access_global(address, bytes, buffer),
        ZET_DEBUG_MEMORY_SPACE_TYPE_ELF => access_file(address, bytes, buffer),
        ZET_DEBUG_MEMORY_SPACE_TYPE_SLM if is_all => Err(ZE_RESULT_ERROR_NOT_AVAILABLE),
        ZET_DEBUG_MEMORY_SPACE_TYPE_SLM => with_stopped(handle, thread, |stopped| {
            buffer.copy_within(
                &mut stopped.local,
                LOCAL_MEMORY_BYTES.into(),
                address,
                bytes,
            )
        }),
        ZET_DEBUG_MEMORY_SPACE_TYPE_BARRIER => Err(ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION),
        _ => Err(ZE_RESULT_ERROR_INVALID_ENUMERATION),
    }
}

fn access_registers(
    stopped: &mut Stopped,
    kind: u32,
    [start, count]: [u32; 2],
    buffer: Buffer,
) -> Result {
    let mut sets = REGISTER_SETS.iter().zip(&mut stopped.registers);
    let (set, registers) = sets
        .find(|(set, _)| set.kind == kind)
        .ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
    let is_allowed = set.is_writable || matches!(buffer, Buffer::Into(_));
    require(
        is_allowed && start < set.count,
        ZE_RESULT_ERROR_INVALID_ARGUMENT,
    )?;
    let [limit, offset, bytes] =
        [set.count, start, count].map(|number| u64::from(number) * u64::from(set.bytes));
    buffer.copy_within(registers, limit, offset, bytes as usize)
}

fn describe_registers(count: *mut u32, sets: *mut zet_debug_regset_properties_t) -> Result {
    enumerate(count, sets, REGISTER_SETS.len(), |index, properties| {
        let set = &REGISTER_SETS[index];
        let writing = if set.is_writable {
            ZET_DEBUG_REGSET_FLAG_WRITEABLE
        } else {
            0
        };
        properties.type_ = set.kind;
        properties.version = 0;
        properties.generalFlags = ZET_DEBUG_REGSET_FLAG_READABLE | writing;
        properties.deviceFlags = 0;
        properties.count = set.count;
        properties.bitSize = set.bytes * 8;
        properties.byteSize = set.bytes;
    })
}

implement! {
    zetDebugReadMemory(session, thread, space, bytes, buffer) {
        access_memory(session, thread, space, bytes, Buffer::Into(buffer))
    }
    zetDebugWriteMemory(session, thread, space, bytes, buffer) {
        access_memory(session, thread, space, bytes, Buffer::From(buffer))
    }
    zetDebugGetRegisterSetProperties(device, count, sets) {
        objects::get::<Device>(device.0).and_then(|_| describe_registers(count, sets))
    }
    zetDebugGetThreadRegisterSetProperties(session, thread, count, sets) {
        with_stopped(session, thread, |_| describe_registers(count, sets))
    }
    zetDebugReadRegisters(session, thread, kind, start, count, buffer) {
        with_stopped(session, thread, |stopped| access_registers(stopped, kind, [start, count], Buffer::Into(buffer)))
    }
    zetDebugWriteRegisters(session, thread, kind, start, count, buffer) {
        with_stopped(session, thread, |stopped| access_registers(stopped, kind, [start, count], Buffer::From(buffer)))
    }
}
