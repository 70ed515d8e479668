//! A little of what `scripts/fuzz` does.

use std::collections::BTreeMap;

use lanescope_fuzz::{read, seeds};

const MUTANTS_PER_SEED: usize = 4;
const ODD: [&[u8]; 6] = [
    b"\0",
    b"-",
    b"99999999999999999",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"\xff\x7f",
    b"[{",
];

#[test]
fn every_format_has_a_seed_with_events_and_no_mutant_panics() {
    let mut chance = fastrand::Rng::with_seed(1);
    let mut events = BTreeMap::<_, u64>::new();
    for (kind, seed) in seeds() {
        *events.entry(kind).or_default() += read(&seed).unwrap_or(0);
        for _ in 0..MUTANTS_PER_SEED {
            let mut mutant = seed.clone();
            for _ in 0..3 {
                let at = chance.usize(..mutant.len());
                mutant.splice(at..at + 1, ODD[chance.usize(..ODD.len())].iter().copied());
            }
            read(&mutant);
        }
    }
    assert!(
        events.len() == 9 && events.values().all(|count| *count > 20),
        "{events:?}"
    );
}
