//! Leaves out the files of a folder that repeat another, so that no recording counts twice.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};

use lanescope_trace::LossCode;

use super::{Format, Input, plain_name};
use crate::rocprof;
use crate::store::Store;

/// Of `t.json`, `t.json.gz` and `t.json.zst`, keeps the first. `inputs` is in the order of their names.
pub fn drop_compressed_twins(inputs: &mut Vec<Input>, store: &mut Store) {
    let count = inputs.len();
    let mut names = BTreeSet::new();
    inputs.retain(|input| names.insert(plain_name(&input.name).to_owned()));
    let reason = "compressed files were left out for those of the same name beside them";
    store.lose(LossCode::Duplicate, reason.into(), (count - inputs.len()) as u64, "");
}

/// Of files with the same bytes, such as `trace.json` and `trace (1).json`, keeps the first.
pub fn drop_copies(inputs: &mut Vec<Input>, store: &mut Store) {
    let mut count_by_len = BTreeMap::<u64, usize>::new();
    inputs.iter().for_each(|input| *count_by_len.entry(input.len).or_default() += 1);
    let mut originals = BTreeMap::new();
    inputs.retain(|input| {
        // An OTF2 anchor says nothing of the events beside it.
        if count_by_len[&input.len] == 1 || input.format == Format::Otf2 || !input.looks_like_trace {
            return true;
        }
        let Ok(hash) = content_hash(input) else { return true };
        // Each process of a rocprofv3 job rightly has the same table of agents.
        let is_csv = matches!(input.format, Format::RocprofCsv { .. });
        let process = is_csv.then(|| rocprof::outputs::prefix(&input.name).to_owned());
        let original = originals.entry((input.len, hash, process)).or_insert_with(|| input.name.clone());
        let is_copy = *original != input.name;
        let reason = format!("{} is a copy of {original}, and was left out", input.name);
        store.lose(LossCode::Duplicate, reason, is_copy.into(), "");
        !is_copy
    });
}

fn content_hash(input: &Input) -> io::Result<u64> {
    const CHUNK_LEN: u64 = 1 << 16;
    let mut file = std::fs::File::open(&input.path)?;
    let mut hasher = DefaultHasher::new();
    let mut chunk = Vec::new();
    while file.by_ref().take(CHUNK_LEN).read_to_end(&mut chunk)? > 0 {
        hasher.write(&chunk);
        chunk.clear();
    }
    Ok(hasher.finish())
}
