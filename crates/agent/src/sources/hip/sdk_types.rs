//! What the agent uses of rocprofiler-sdk 1.x. Structures are given up to the last field that is
//! read.

use std::ffi::{c_char, c_int, c_void};

use crate::hook::libraries::functions;

/// The id of a context, buffer, agent or the like. Each is a structure of one word in C.
pub type Id = u64;
pub type Status = c_int;
pub const SUCCESS: Status = 0;

// Kinds of callback.
pub const HIP_CALLS: u32 = 5;
pub const CODE_OBJECTS: u32 = 10;
pub const HIP_STREAMS: u32 = 20;
// Kinds of record. The first two are also kinds of request for an external correlation.
pub const COPY: u32 = 10;
pub const DISPATCH: u32 = 11;
pub const ALLOCATION: u32 = 16;
pub const ALLOCATION_REQUEST: u32 = 15;

pub const KERNEL_SYMBOL_OPERATION: u32 = 2;
pub const SET_STREAM_OPERATION: u32 = 3;
pub const ENTER_PHASE: u32 = 1;
pub const TRACING_CATEGORY: u32 = 1;
pub const LOSSLESS: u32 = 2;
pub const AGENT_VERSION: u32 = 1;
pub const GPU_AGENT: u32 = 2;
/// A call's data ends with its result, in a union of this size.
pub const RESULT_BYTES: usize = 24;

/// `rocprofiler_client_id_t`.
#[repr(C)]
pub struct Client {
    pub size: usize,
    pub name: *const c_char,
}

/// `rocprofiler_tool_configure_result_t`.
#[repr(C)]
pub struct Tool {
    pub size: usize,
    pub initialize: unsafe extern "C" fn(*const c_void, *mut c_void) -> c_int,
    pub finalize: unsafe extern "C" fn(*mut c_void),
    pub data: usize,
}

/// `rocprofiler_callback_tracing_record_t`. It is passed by value, and so is given whole.
#[repr(C)]
pub struct Event {
    pub context: Id,
    pub thread: u64,
    pub correlation: u64,
    pub external: u64,
    pub ancestor: u64,
    pub kind: u32,
    pub operation: u32,
    pub phase: u32,
    pub data: *const c_void,
}

#[repr(C)]
pub struct KernelSymbol {
    pub size: u64,
    pub kernel: Id,
    pub code_object: Id,
    pub name: *const c_char,
    pub object: u64,
    pub segments_and_scalar_registers: [u32; 5],
    pub vector_registers: u32,
}

#[repr(C)]
pub struct StreamChange {
    pub size: u64,
    pub stream: Id,
}

/// A CPU or a GPU, which the SDK calls an agent.
#[repr(C)]
pub struct Agent {
    pub size: u64,
    pub id: Id,
    pub kind: u32,
    pub properties: [u32; 61],
    pub product: *const c_char,
    pub model: *const c_char,
    pub absolute_node: u32,
    pub node: u32,
}

/// `rocprofiler_record_header_t`.
#[repr(C)]
pub struct Header {
    pub category: u32,
    pub kind: u32,
    pub record: *const c_void,
}

/// The fields with which the records of a dispatch and of a copy both begin.
#[repr(C)]
pub struct OpStart {
    pub size: u64,
    pub kind: u32,
    pub operation: u32,
    pub correlation: u64,
    pub external: u64,
    pub thread: u64,
    pub times_ns: [u64; 2],
}

#[repr(C)]
pub struct Dispatch {
    pub start: OpStart,
    pub info_size: u64,
    pub agent: Id,
    pub queue: Id,
    pub kernel: Id,
    pub number: u64,
    pub private_bytes: u32,
    pub shared_bytes: u32,
    pub block: [u32; 3],
    /// The size of the grid in work-items, and not in blocks.
    pub grid: [u32; 3],
}

#[repr(C)]
pub struct Copy {
    pub start: OpStart,
    pub destination: Id,
    pub source: Id,
    pub bytes: u64,
}

#[repr(C)]
pub struct Allocation {
    pub size: u64,
    pub kind: u32,
    pub operation: u32,
    pub correlation: u64,
    pub external: u64,
    pub ancestor: u64,
    pub thread: u64,
    pub times_ns: [u64; 2],
    pub agent: Id,
    pub address: u64,
    pub bytes: u64,
}

pub type OnEvent = unsafe extern "C" fn(Event, *mut u64, *mut c_void);
pub type OnRecords = unsafe extern "C" fn(Id, Id, *const *const Header, usize, *mut c_void, u64);
pub type OnRequest = unsafe extern "C" fn(u64, Id, u32, u32, u64, *mut u64, *mut c_void) -> c_int;
pub type OnAgents = unsafe extern "C" fn(u32, *const *const Agent, usize, *mut c_void) -> Status;

functions! {
    pub struct Sdk {
        create_context = c"rocprofiler_create_context": unsafe extern "C" fn(*mut Id) -> Status;
        start_context = c"rocprofiler_start_context": unsafe extern "C" fn(Id) -> Status;
        create_buffer = c"rocprofiler_create_buffer":
            unsafe extern "C" fn(Id, usize, usize, u32, OnRecords, *mut c_void, *mut Id) -> Status;
        flush_buffer = c"rocprofiler_flush_buffer": unsafe extern "C" fn(Id) -> Status;
        trace_to_buffer = c"rocprofiler_configure_buffer_tracing_service":
            unsafe extern "C" fn(Id, u32, *const u32, usize, Id) -> Status;
        trace_to_callback = c"rocprofiler_configure_callback_tracing_service":
            unsafe extern "C" fn(Id, u32, *const u32, usize, OnEvent, *mut c_void) -> Status;
        answer_requests = c"rocprofiler_configure_external_correlation_id_request_service":
            unsafe extern "C" fn(Id, *const u32, usize, OnRequest, *mut c_void) -> Status;
        operation_name = c"rocprofiler_query_callback_tracing_kind_operation_name":
            unsafe extern "C" fn(u32, u32, *mut *const c_char, *mut u64) -> Status;
        list_agents = c"rocprofiler_query_available_agents":
            unsafe extern "C" fn(u32, OnAgents, usize, *mut c_void) -> Status;
    }
}
