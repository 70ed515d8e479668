//! What CUDA's events, syncs and launch queue make streams and threads wait for.
//!
//! Events and syncs are read from the callbacks of their own calls, so a launch pays nothing for
//! them. Only CUPTI sees that the queue is full, and says so in an activity record.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Mutex;

use lanescope_format::record::Record;
use lanescope_format::record::edges::{DeviceStream, Edge};
use lanescope_format::time::Ticks;
use rustc_hash::FxHashMap;

use super::cupti::{Call, Cupti, Handle};
use crate::core::guard::lock;
use crate::core::recorder::{self, PerProcess};
use crate::core::{os, peek};
use crate::sources::shared::edges::Parameters;

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`, which name one of the two default streams.
const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;

/// A call that has succeeded.
pub struct Returned<'a> {
    pub cupti: &'a Cupti,
    pub call: &'a Call,
    /// Whether the function takes the null stream for the thread's own default stream.
    pub is_per_thread: bool,
}

impl Parameters for Returned<'_> {
    fn handle(&self, position: usize) -> Option<usize> {
        peek::value(self.call.parameters.cast::<usize>().wrapping_add(position))
    }

    fn stream(&self, position: usize) -> Option<DeviceStream> {
        let (handle, is_per_thread) = match self.handle(position)? {
            LEGACY_STREAM => (0, false),
            PER_THREAD_STREAM => (0, true),
            handle => (handle, self.is_per_thread),
        };
        let in_context = |context: Handle| {
            // SAFETY: the call has just succeeded with this stream, so the stream is live.
            let id = unsafe {
                self.cupti
                    .stream_id(context, handle as *mut c_void, is_per_thread)
            };
            id.map(u64::from)
        };
        // A program may use a stream of another device than the current one.
        Some(match in_context(self.call.context) {
            Some(stream) => DeviceStream {
                device: self.device(),
                stream,
            },
            None => DeviceStream {
                device: None,
                stream: in_context(std::ptr::null_mut())?,
            },
        })
    }

    fn device(&self) -> Option<u32> {
        self.cupti.device_of(self.call.context)
    }
}

/// The tid of each thread that has called CUDA, by the low half of its `pthread_t`, which is how
/// CUPTI names it. The C library reuses those values, which bounds the map.
static TIDS: PerProcess<Mutex<FxHashMap<u32, u32>>> = PerProcess::new();

/// Makes the calling thread known to [`record_full_queue`].
#[inline]
pub fn note_thread() {
    thread_local!(static IS_KNOWN: Cell<bool> = const { Cell::new(false) });
    if !IS_KNOWN.replace(true) {
        // SAFETY: `pthread_self` has no preconditions.
        let thread = unsafe { libc::pthread_self() } as u32;
        lock(TIDS.get()).insert(thread, os::tid());
    }
}

/// Records that the thread which CUPTI calls `thread` was blocked on a full queue. A thread that
/// never called CUDA is the driver's own, and holds up no launch.
pub fn record_full_queue(thread: u32, start: Ticks, end: Ticks) {
    let tid = lock(TIDS.get()).get(&thread).copied();
    if let Some(tid) = tid {
        recorder::write_shared_record(Record::Edge(Edge::QueueFull { tid, start, end }));
    }
}
