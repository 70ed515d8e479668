//! Raw data, which is a row of reports of one size, and the formulas that turn a report into a
//! metric's value.

use lanescope_level_zero::*;

use crate::{Result, require};

const WORDS: usize = 16;
pub const REPORT_BYTES: usize = WORDS * 8;
const CORE_MEGAHERTZ: u64 = 1000;

pub type Counts = [u64; WORDS - 4];

/// Indices into the counts of [`Source::Counters`].
pub mod counter {
    pub const TIME: usize = 0;
    /// This count and the next three are in nanoseconds times percent.
    pub const BUSY: usize = 1;
    pub const ACTIVE: usize = 2;
    pub const STALLED: usize = 3;
    pub const OCCUPIED: usize = 4;
    pub const READ: usize = 5;
    pub const WRITTEN: usize = 6;
    pub const GROUPS: usize = 7;
    pub const THREADS: usize = 8;
    pub const MARKER: usize = 9;
    pub const ERROR: usize = 10;
}

/// A part of the hardware that collects for one group at a time. The number is its domain and its
/// id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Counters = 1,
    /// This source and the next count an [`Event`] and its value.
    KernelEvents = 2,
    TransferEvents = 3,
    /// It counts an instruction pointer, and then the threads in each state.
    Stalls = 100,
}

#[derive(Clone, Copy)]
pub enum Event {
    KernelStart,
    KernelEnd,
    Marker,
    Transfer,
}

#[derive(Clone, Copy)]
pub struct Report {
    pub source: Source,
    /// The tile, counted in the device that collects.
    pub set: usize,
    pub ticks: u64,
    /// Whether the reports just before this one were dropped.
    pub follows_gap: bool,
    pub counts: Counts,
}

pub fn to_bytes(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn to_words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from_le_bytes(*word))
}

impl Source {
    fn from_id(id: u64) -> Option<Self> {
        let all = [
            Self::Counters,
            Self::KernelEvents,
            Self::TransferEvents,
            Self::Stalls,
        ];
        all.into_iter().find(|source| *source as u64 == id)
    }
}

impl Report {
    pub fn words(self) -> impl Iterator<Item = u64> {
        [
            self.source as u64,
            self.set as u64,
            self.ticks,
            self.follows_gap.into(),
        ]
        .into_iter()
        .chain(self.counts)
    }

    /// Refuses bytes that no device with this many sets has given.
    pub fn parse_all(bytes: &[u8], sets: usize) -> Result<Vec<Self>> {
        require(
            bytes.len().is_multiple_of(REPORT_BYTES),
            ZE_RESULT_ERROR_INVALID_SIZE,
        )?;
        let parse = |bytes| {
            let words: [u64; WORDS] = to_words(bytes).collect::<Vec<_>>().try_into().ok()?;
            let [source, set, ticks, gap, counts @ ..] = words;
            let source = Source::from_id(source).filter(|_| set < sets as u64)?;
            Some(Self {
                source,
                set: set as usize,
                ticks,
                follows_gap: gap != 0,
                counts,
            })
        };
        bytes
            .chunks(REPORT_BYTES)
            .map(parse)
            .collect::<Option<_>>()
            .ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)
    }
}

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub enum Formula {
    /// The report's start, in nanoseconds of the device's counter.
    BeginTime,
    Megahertz,
    Count(usize),
    /// A count, over a divisor.
    Part(usize, u64),
    Percent(usize),
    PerNanosecond(usize),
    /// The value of an [`Event`] with this number, which is decoded and never calculated.
    Event(u64),
}

impl Formula {
    pub fn value_type(self) -> zet_value_type_t {
        match self {
            Self::Percent(_) | Self::PerNanosecond(_) => ZET_VALUE_TYPE_FLOAT32,
            Self::Part(..) => ZET_VALUE_TYPE_FLOAT64,
            _ => ZET_VALUE_TYPE_UINT64,
        }
    }

    /// Calculates the value, or with `is_maximum` the most that it could have been. That is known
    /// only of a percentage.
    pub fn apply(self, report: &Report, hertz: u64, is_maximum: bool) -> zet_typed_value_t {
        let count = |index: usize| report.counts.get(index).copied().unwrap_or(0);
        let rate = |index| (count(index) as f64 / count(counter::TIME).max(1) as f64) as f32;
        let mut value = zet_value_t::default();
        match self {
            Self::BeginTime => {
                value.ui64 =
                    (u128::from(report.ticks) * 1_000_000_000 / u128::from(hertz.max(1))) as u64
            }
            Self::Megahertz => value.ui64 = CORE_MEGAHERTZ,
            Self::Count(index) => value.ui64 = count(index),
            Self::Part(index, divisor) => value.fp64 = count(index) as f64 / divisor as f64,
            Self::Percent(index) => {
                value.fp32 = if is_maximum {
                    100.0
                } else {
                    rate(index).min(100.0)
                }
            }
            Self::PerNanosecond(index) => value.fp32 = rate(index),
            Self::Event(_) => value.ui64 = count(1),
        }
        zet_typed_value_t {
            type_: self.value_type(),
            value,
        }
    }
}
