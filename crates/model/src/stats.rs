//! Summary statistics of whole numbers, such as durations in nanoseconds.

use serde::{Deserialize, Serialize};

/// The count, sum, extremes and variance of some values, in constant memory.
///
/// All that it holds are integers, so nothing is rounded until a result is read. Values may be
/// added and parts merged in any order, and the result is the same to the last bit. That holds as
/// long as the magnitudes of the values add up to no more than `i64::MAX`, which is 292 years of
/// nanoseconds. Past that the sums saturate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    count: u64,
    sum: i64,
    min: i64,
    max: i64,
    squares: u128,
}

impl Default for Stats {
    fn default() -> Self {
        // The first value replaces both extremes, so adding needs no test for being empty.
        Self {
            count: 0,
            sum: 0,
            min: i64::MAX,
            max: i64::MIN,
            squares: 0,
        }
    }
}

impl Stats {
    /// Gives the statistics of a single value.
    #[inline]
    pub fn of(value: i64) -> Self {
        let magnitude = u128::from(value.unsigned_abs());
        Self {
            count: 1,
            sum: value,
            min: value,
            max: value,
            squares: magnitude * magnitude,
        }
    }

    #[inline]
    pub fn add(&mut self, value: i64) {
        self.merge(&Self::of(value));
    }

    #[inline]
    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.sum = self.sum.saturating_add(other.sum);
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.squares = self.squares.saturating_add(other.squares);
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn sum(&self) -> i64 {
        self.sum
    }

    /// The smallest value, or 0 if there is none.
    pub fn min(&self) -> i64 {
        if self.count == 0 { 0 } else { self.min }
    }

    /// The largest value, or 0 if there is none.
    pub fn max(&self) -> i64 {
        if self.count == 0 { 0 } else { self.max }
    }

    /// The arithmetic mean, or 0 if there is no value.
    pub fn mean(&self) -> f64 {
        self.sum as f64 / self.count.max(1) as f64
    }

    pub fn sum_of_squares(&self) -> f64 {
        self.squares as f64
    }

    /// The sample variance, which divides by one less than the count. It is 0 for fewer than two
    /// values.
    ///
    /// The textbook `Σx² − (Σx)²/n` subtracts two nearly equal numbers when the values are large
    /// and close together, and in floating point only rounding error is left. So the subtraction is
    /// done in integers. With `|Σx| = q·n + r`, the term `(Σx)²/n` is `q·(|Σx| + r) + r²/n`, and
    /// only the small `r²/n` has a fraction.
    pub fn variance(&self) -> f64 {
        if self.count < 2 {
            return 0.0;
        }
        let count = u128::from(self.count);
        let sum = u128::from(self.sum.unsigned_abs());
        let quotient = sum / count;
        let remainder = sum % count;
        let whole = quotient * (sum + remainder) + remainder * remainder / count;
        let fraction = (remainder * remainder % count) as f64 / count as f64;
        let squared_deviations = self.squares.saturating_sub(whole) as f64 - fraction;
        squared_deviations.max(0.0) / (count - 1) as f64
    }

    /// The sample standard deviation.
    pub fn std_dev(&self) -> f64 {
        self.variance().sqrt()
    }
}

impl FromIterator<i64> for Stats {
    fn from_iter<I: IntoIterator<Item = i64>>(values: I) -> Self {
        values.into_iter().map(Self::of).sum()
    }
}

impl std::iter::Sum for Stats {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total.merge(&part));
        total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_set_has_the_values_worked_out_by_hand() {
        let stats = Stats::from_iter([2, 4, 4, 4, 5, 5, 7, 9]);
        assert_eq!(
            (stats.count(), stats.sum(), stats.min(), stats.max()),
            (8, 40, 2, 9)
        );
        assert_eq!(
            (stats.mean(), stats.sum_of_squares(), stats.variance()),
            (5.0, 232.0, 32.0 / 7.0)
        );
        assert_eq!(Stats::from_iter([-3, -1, 2, 0]).variance(), 13.0 / 3.0);
    }

    #[test]
    fn large_values_that_lie_close_keep_their_variance() {
        let days_ns = 1_000_000_000_000_000;
        assert_eq!(
            Stats::from_iter([4, 7, 13, 16].map(|offset| days_ns + offset)).variance(),
            30.0
        );
        assert_eq!(Stats::from_iter([days_ns, days_ns + 1]).variance(), 0.5);
        assert_eq!(Stats::from_iter([days_ns; 1000]).variance(), 0.0);
    }

    #[test]
    fn parts_merge_to_the_same_whole_in_any_order() {
        let values: Vec<i64> = (0..50)
            .map(|index| index * index * 1_000_003 % 999_983)
            .collect();
        for cut in 0..=values.len() {
            let (head, tail) = values.split_at(cut);
            let mut merged = Stats::from_iter(tail.iter().copied());
            merged.merge(&Stats::from_iter(head.iter().copied()));
            assert_eq!(merged, Stats::from_iter(values.iter().copied()));
        }
    }

    #[test]
    fn no_values_give_zeros_and_absurd_values_do_not_overflow() {
        let empty = Stats::default();
        assert_eq!(
            (empty.min(), empty.max(), empty.mean(), empty.variance()),
            (0, 0, 0.0, 0.0)
        );
        let absurd = Stats::from_iter([i64::MAX; 9]);
        assert_eq!(absurd.sum(), i64::MAX);
        assert!(absurd.variance().is_finite());
    }
}
