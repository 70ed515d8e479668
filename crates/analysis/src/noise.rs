//! How much two sets of repeated measurements differ by chance. It is Yuen's test, which leaves out
//! the fastest and the slowest fifth of each set, so that one disturbed run neither trips a gate
//! nor blinds it.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// A set of measurements, without its extremes.
struct Trimmed {
    mean: f64,
    kept: f64,
    /// The winsorized sum of squares: that of the whole set, with each extreme moved in to the
    /// nearest value that is kept.
    sum_of_squares: f64,
}

fn mean_of(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Sums the squared distances from the mean.
fn sum_of_squares(values: &[f64]) -> f64 {
    let mean = mean_of(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}

impl Trimmed {
    fn of(values: &[f64]) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let kept = &sorted[values.len() / 5..values.len() - values.len() / 5];
        let moved_in: Vec<_> = sorted
            .iter()
            .map(|value| value.clamp(kept[0], kept[kept.len() - 1]))
            .collect();
        Self {
            mean: mean_of(kept),
            kept: kept.len() as f64,
            sum_of_squares: sum_of_squares(&moved_in),
        }
    }

    fn variance_of_mean(&self) -> f64 {
        self.sum_of_squares / (self.kept * (self.kept - 1.0))
    }
}

/// The mean of the values without the lowest and the highest fifth. There must be at least one
/// value.
pub fn typical(values: &[f64]) -> f64 {
    Trimmed::of(values).mean
}

/// Half the width of the 95% interval for the difference of the two [`typical`] values. A set of
/// one is taken to scatter as the other does.
pub fn of_difference(before: &[f64], after: &[f64]) -> Option<f64> {
    let (variance, freedom) = match (before, after) {
        ([_], [_]) => return None,
        // A single run is not trimmed, so it is held against the other side's whole scatter.
        ([_], many) | (many, [_]) => {
            let count = many.len() as f64;
            (
                sum_of_squares(many) / (count - 1.0) * (1.0 + 1.0 / count),
                count - 1.0,
            )
        }
        _ => {
            let sets = [before, after].map(Trimmed::of);
            let variance: f64 = sets.iter().map(Trimmed::variance_of_mean).sum();
            let spread: f64 = sets
                .iter()
                .map(|set| set.variance_of_mean().powi(2) / (set.kept - 1.0))
                .sum();
            (variance, variance.powi(2) / spread)
        }
    };
    Some(if variance > 0.0 {
        student(freedom) * variance.sqrt()
    } else {
        0.0
    })
}

/// The 97.5th percentile of Student's distribution, which bounds a two-sided 95% interval.
/// `freedom` need not be whole. The result is NaN if `freedom` is not above 0.
fn student(freedom: f64) -> f64 {
    StudentsT::new(0.0, 1.0, freedom).map_or(f64::NAN, |curve| curve.inverse_cdf(0.975))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::Rng;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    use super::*;

    #[test]
    fn percentiles_are_those_of_the_tables() {
        for (freedom, listed) in [
            (1.0, 12.706),
            (2.0, 4.303),
            (3.0, 3.182),
            (4.0, 2.776),
            (8.0, 2.306),
            (30.0, 2.042),
            (1000.0, 1.962),
        ] {
            assert!((student(freedom) - listed).abs() < 0.0005, "{freedom}");
        }
    }

    /// Counts how many of 2,000 trials report a slowdown, with times that scatter by 3%.
    fn slowdowns_seen(runs: [usize; 2], factor: f64, disturbance: f64) -> usize {
        let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let mut normal = || {
            (0..12)
                .map(|_| f64::from(random.next_u32()) / f64::from(u32::MAX))
                .sum::<f64>()
                - 6.0
        };
        let mut is_seen = || {
            let mut before: Vec<_> = (0..runs[0]).map(|_| 1.0 + 0.03 * normal()).collect();
            let after: Vec<_> = (0..runs[1]).map(|_| factor + 0.03 * normal()).collect();
            before[0] += disturbance;
            typical(&after) - typical(&before) > of_difference(&before, &after).unwrap()
        };
        (0..2000).filter(|_| is_seen()).count()
    }

    #[test]
    fn chance_is_rarely_taken_for_a_slowdown() {
        for runs in [[2, 2], [3, 3], [5, 5], [5, 1], [1, 10], [10, 10]] {
            assert!(slowdowns_seen(runs, 1.0, 0.0) < 90, "{runs:?}");
        }
    }

    #[test]
    fn one_disturbed_run_does_not_hide_a_slowdown() {
        assert!(slowdowns_seen([5, 5], 1.2, 1.0) > 1950);
    }
}
