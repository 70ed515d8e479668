//! Suggests what the user meant by a name that does not exist.

const MAX_SUGGESTIONS: usize = 5;
const MIN_LIKENESS: f64 = 0.5;

/// The candidates that are most like `name`, the nearest first. Case does not matter, and a
/// candidate that contains the name always counts as near.
pub fn near_matches<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let name = name.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let bonus = if candidate.contains(&name) {
            MIN_LIKENESS
        } else {
            0.0
        };
        strsim::normalized_damerau_levenshtein(&name, &candidate) + bonus
    };
    let mut near: Vec<_> = candidates
        .into_iter()
        .map(|candidate| (likeness(candidate), candidate))
        .filter(|(likeness, _)| *likeness >= MIN_LIKENESS)
        .collect();
    near.sort_by(|one, other| other.0.total_cmp(&one.0).then(one.1.cmp(other.1)));
    near.dedup();
    near.into_iter()
        .take(MAX_SUGGESTIONS)
        .map(|(_, candidate)| candidate)
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn near_matches_forgive_case_slips_and_missing_parts() {
        let groups = ["ComputeBasic", "ComputeExtended", "EuStallSampling", "dram"];
        assert_eq!(
            super::near_matches("computebasci", groups)[0],
            "ComputeBasic"
        );
        assert_eq!(super::near_matches("stall", groups), ["EuStallSampling"]);
        assert!(super::near_matches("zzz", groups).is_empty());
    }
}
