//! A device's threads, and the registers of one that has stopped, which are numbered as Intel's
//! driver does.

use std::ops::Range;

use lanescope_level_zero::*;

use crate::code::INSTRUCTION_BASE;
use crate::device::THREAD_SHAPE;
use crate::settings::Trap;
use crate::work::Work;
use crate::{Result, require};

/// A slice, a subslice, an EU and a thread. In a pattern, any may be [`ANY`].
pub type Thread = [u32; 4];
pub const ANY: u32 = u32::MAX;

pub struct RegisterSet {
    pub kind: u32,
    pub count: u32,
    pub bytes: u32,
    pub is_writable: bool,
}

/// The sets of registers: general, channel enable, status, control, and base addresses.
pub const REGISTER_SETS: [RegisterSet; 5] = [
    RegisterSet {
        kind: 1,
        count: 128,
        bytes: 32,
        is_writable: true,
    },
    RegisterSet {
        kind: 4,
        count: 1,
        bytes: 4,
        is_writable: false,
    },
    RegisterSet {
        kind: 5,
        count: 2,
        bytes: 16,
        is_writable: true,
    },
    RegisterSet {
        kind: 6,
        count: 1,
        bytes: 16,
        is_writable: true,
    },
    RegisterSet {
        kind: 11,
        count: 9,
        bytes: 8,
        is_writable: false,
    },
];
const INSTRUCTION_BASE_REGISTER: usize = 4;

pub enum Cause {
    Interrupt,
    Trap(Trap),
}

pub struct Stopped {
    /// The time and the units of the thread's kernel, which tell that kernel from others.
    time: Range<i64>,
    units: Range<usize>,
    /// The bytes of each set, in the order of [`REGISTER_SETS`].
    pub registers: [Vec<u8>; REGISTER_SETS.len()],
    /// Shared local memory, as far as it has been touched.
    pub local: Vec<u8>,
}

impl Stopped {
    pub fn new(work: &Work, time_ns: i64, cause: Cause) -> Self {
        let cause_bit = match cause {
            Cause::Interrupt => 30,
            Cause::Trap(Trap::Exception) => 29,
            Cause::Trap(Trap::PageFault | Trap::StrayAccess) => 16,
        };
        let pointer = work
            .address_at(time_ns)
            .map_or(0, |address| (address - INSTRUCTION_BASE) as u32);
        let mut registers = REGISTER_SETS.map(|set| vec![0; (set.count * set.bytes) as usize]);
        let [general, channels, _, control, bases] = &mut registers;
        general
            .chunks_mut(REGISTER_SETS[0].bytes as usize)
            .zip(0..)
            .for_each(|(bytes, number)| bytes.fill(number));
        channels.fill(0xff);
        *control = [0, 1_u32 << cause_bit, pointer, 0]
            .map(u32::to_le_bytes)
            .concat();
        bases.as_chunks_mut().0[INSTRUCTION_BASE_REGISTER] = INSTRUCTION_BASE.to_le_bytes();
        Self {
            time: work.time.clone(),
            units: work.units.clone(),
            registers,
            local: Vec::new(),
        }
    }

    pub fn is_of(&self, work: &Work) -> bool {
        self.time == work.time && self.units == work.units
    }
}

pub fn pattern(
    ze_device_thread_t {
        slice,
        subslice,
        eu,
        thread,
    }: ze_device_thread_t,
) -> Result<Thread> {
    let pattern = [slice, subslice, eu, thread];
    let exists = pattern
        .iter()
        .zip(THREAD_SHAPE)
        .all(|(place, count)| *place == ANY || *place < count);
    require(exists, ZE_RESULT_ERROR_INVALID_ARGUMENT).map(|()| pattern)
}

/// Returns the threads that match a pattern, each with its number. A kernel has a thread for each
/// of its work groups, from number 0.
pub fn matching(pattern: Thread) -> impl Iterator<Item = (u64, Thread)> {
    let size_from = |level: usize| THREAD_SHAPE[level..].iter().product::<u32>();
    let thread = move |number: u32| {
        std::array::from_fn(|level| number / size_from(level + 1) % THREAD_SHAPE[level])
    };
    (0..size_from(0))
        .map(move |number| (number.into(), thread(number)))
        .filter(move |(_, thread): &(_, Thread)| {
            pattern
                .iter()
                .zip(thread)
                .all(|(wanted, part)| *wanted == ANY || wanted == part)
        })
}
