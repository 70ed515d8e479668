//! What is sampled, and when.

use serde::{Deserialize, Serialize};

pub const DEFAULT_HZ: u32 = 1000;
pub const MAX_HZ: u32 = 10_000;
/// The rate of the process counters beside stack samples, unless one is given.
pub const DEFAULT_USAGE_HZ: u32 = 10;
pub const MAX_USAGE_HZ: u32 = 1000;

/// The name of the counter of a process's CPU use.
pub const CPU_COUNTER: &str = "CPU use";
pub const RESIDENT_COUNTER: &str = "resident memory";
pub const VIRTUAL_COUNTER: &str = "virtual memory";

/// The root of a forked child's stack, where the frame after it is a call that the parent made.
pub const INHERITED_FRAME: &str = "(inherited)";

/// A stretch of each process's life, from its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub delay_ns: u64,
    /// A duration of 0 lasts to the process's end.
    pub duration_ns: u64,
}

impl Window {
    pub fn has_ended(self, age_ns: u64) -> bool {
        self.duration_ns > 0 && age_ns.saturating_sub(self.delay_ns) >= self.duration_ns
    }

    pub fn contains(self, age_ns: u64) -> bool {
        age_ns >= self.delay_ns && !self.has_ended(age_ns)
    }
}

/// A choice among a process's threads, which are numbered in order of their start. The first is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ThreadChoice(u128);

impl ThreadChoice {
    pub const ALL: Self = Self(0);

    pub fn contains(self, number: u32) -> bool {
        self == Self::ALL || self.0.checked_shr(number).is_some_and(|bits| bits & 1 == 1)
    }
}

/// Parses a list such as `0,2-5`.
impl std::str::FromStr for ThreadChoice {
    type Err = &'static str;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let bits_of = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let first: u32 = first.trim().parse().ok()?;
            let last: u32 = last.trim().parse().ok()?;
            (first <= last && last < u128::BITS)
                .then(|| (first..=last).fold(0, |bits, number| bits | 1 << number))
        };
        let bits = list
            .split(',')
            .try_fold(0_u128, |bits, item| Some(bits | bits_of(item)?));
        bits.map(Self)
            .ok_or("give thread numbers from 0 to 127, as in 0,2-5")
    }
}

/// JSON has no integer that is wide enough, so a choice is stored as its numbers with spaces
/// between.
impl From<ThreadChoice> for String {
    fn from(ThreadChoice(bits): ThreadChoice) -> Self {
        let numbers = (0..u128::BITS).filter(|number| bits >> number & 1 == 1);
        numbers
            .map(|number| number.to_string())
            .collect::<Vec<_>>()
            .join(" ")
    }
}

impl TryFrom<String> for ThreadChoice {
    type Error = &'static str;

    fn try_from(numbers: String) -> Result<Self, Self::Error> {
        if numbers.is_empty() {
            Ok(Self::ALL)
        } else {
            numbers.replace(' ', ",").parse()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_are_chosen_by_number_and_range() {
        let choice: ThreadChoice = "0,2-3,127".parse().unwrap();
        assert_eq!(
            Vec::from_iter((0..300).filter(|number| choice.contains(*number))),
            [0, 2, 3, 127]
        );
        assert!(ThreadChoice::ALL.contains(300));
        for list in ["", "3-2", "128", "-1", "a", "1,"] {
            assert!(list.parse::<ThreadChoice>().is_err(), "{list}");
        }
    }
}
