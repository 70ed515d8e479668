//! Which records are written, and under which names.

use std::ops::RangeInclusive;

use regex_lite::Regex;

pub use lanescope_format::settings::metrics::KernelNames;

use super::agents::AgentIndex;
use super::records::Domain;

/// A wait and then a stretch of collection, `repeats` times over. With 0 repeats it goes on for
/// ever.
#[derive(Clone, Copy, Debug)]
pub struct Period {
    pub delay_ns: i64,
    pub length_ns: i64,
    pub repeats: u64,
}

pub struct Selection {
    pub domains: Vec<Domain>,
    /// A record that touches this window is kept whole.
    pub window: RangeInclusive<i64>,
    /// The periods follow each other from each process's start. If there are any, a record must
    /// begin in one.
    pub periods: Vec<Period>,
    pub include: Option<Regex>,
    pub exclude: Option<Regex>,
    /// Which of each kernel's dispatches are kept, counted from 1. An empty list keeps all.
    pub iterations: Vec<RangeInclusive<u64>>,
    pub kernel_names: KernelNames,
    /// Whether kernels are named after the innermost pushed range around their launch.
    pub renames_kernels: bool,
    pub agent_index: AgentIndex,
    pub groups_by_queue: bool,
    /// This is added to every time.
    pub shift_ns: i64,
    /// What each process's [`config`](super::ProcessData::config) starts as.
    pub config: serde_json::Value,
}

impl Default for Selection {
    fn default() -> Self {
        Self {
            domains: Domain::ALL.into(),
            window: i64::MIN..=i64::MAX,
            periods: Vec::new(),
            include: None,
            exclude: None,
            iterations: Vec::new(),
            kernel_names: KernelNames::default(),
            renames_kernels: false,
            agent_index: AgentIndex::default(),
            groups_by_queue: false,
            shift_ns: 0,
            config: serde_json::json!({}),
        }
    }
}

impl Selection {
    pub fn collects_at(&self, mut elapsed_ns: i64) -> bool {
        for period in &self.periods {
            let round_ns = period.delay_ns.saturating_add(period.length_ns).max(1);
            if period.repeats == 0 || (elapsed_ns / round_ns).cast_unsigned() < period.repeats {
                return elapsed_ns % round_ns >= period.delay_ns;
            }
            elapsed_ns -= round_ns * period.repeats.cast_signed();
        }
        self.periods.is_empty()
    }

    pub fn has_kernel(&self, name: &str) -> bool {
        self.include
            .as_ref()
            .is_none_or(|pattern| pattern.is_match(name))
            && !self
                .exclude
                .as_ref()
                .is_some_and(|pattern| pattern.is_match(name))
    }

    pub fn has_iteration(&self, iteration: u64) -> bool {
        self.iterations.is_empty()
            || self
                .iterations
                .iter()
                .any(|range| range.contains(&iteration))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_follow_each_other_and_the_last_may_never_end() {
        let collected = |periods: &[(i64, i64, u64)]| {
            let periods = periods
                .iter()
                .map(|&(delay_ns, length_ns, repeats)| Period {
                    delay_ns,
                    length_ns,
                    repeats,
                });
            let selection = Selection {
                periods: periods.collect(),
                ..Selection::default()
            };
            (0..14)
                .filter(|time| selection.collects_at(*time))
                .collect::<Vec<_>>()
        };
        assert_eq!(collected(&[(1, 2, 2)]), [1, 2, 4, 5]);
        assert_eq!(collected(&[(0, 2, 1), (3, 1, 0)]), [0, 1, 5, 9, 13]);
    }
}
