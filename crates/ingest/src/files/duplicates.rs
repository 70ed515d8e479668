//! Leaves out the files of a folder that repeat another, so that no recording counts twice.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::path::Path;

use lanescope_model::{LossCode, Progress};

use super::{Input, decompressed, plain_name};
use crate::collector::Collector;
use crate::formats::Format;
use crate::rocprof;

/// Keeps only the first of `t.json`, `t.json.gz` and `t.json.zst`. `inputs` must be in the order of
/// their names.
///
/// A twin with other content may be another recording or the same one edited, so it is left out
/// with a warning.
pub fn drop_compressed_twins(inputs: &mut Vec<Input>, collector: &mut Collector) {
    let hash_of = |path: &Path| {
        decompressed(path, Progress::default())
            .and_then(content_hash)
            .ok()
    };
    let mut originals = BTreeMap::new();
    inputs.retain(|input| {
        let original = originals
            .entry(plain_name(&input.name).to_owned())
            .or_insert_with(|| input.path.clone());
        if *original == input.path {
            return true;
        }
        if hash_of(original) == hash_of(&input.path) {
            let reason = "compressed files were left out for those of the same name beside them";
            collector.lose(LossCode::Duplicate, reason.into(), 1, "");
        } else {
            let reason = format!(
                "{} differs from the file of the same name beside it, and was left out",
                input.name
            );
            collector.lose(LossCode::NotRead, reason, 1, "to read both, rename one");
        }
        false
    });
}

/// Keeps only the first of files with the same bytes, such as `trace.json` and `trace (1).json`.
pub fn drop_copies(inputs: &mut Vec<Input>, collector: &mut Collector) {
    let mut count_by_len = BTreeMap::<u64, usize>::new();
    inputs
        .iter()
        .for_each(|input| *count_by_len.entry(input.len).or_default() += 1);
    let mut originals = BTreeMap::new();
    inputs.retain(|input| {
        // An OTF2 anchor says nothing of the events beside it.
        if count_by_len[&input.len] == 1 || input.format == Format::Otf2 || !input.looks_like_trace
        {
            return true;
        }
        let Ok(hash) = File::open(&input.path).and_then(content_hash) else {
            return true;
        };
        // Each process of a rocprofv3 job rightly has the same table of agents.
        let is_csv = matches!(input.format, Format::RocprofCsv { .. });
        let process = is_csv.then(|| rocprof::outputs::prefix(&input.name).to_owned());
        let original = originals
            .entry((input.len, hash, process))
            .or_insert_with(|| input.name.clone());
        let is_copy = *original != input.name;
        let reason = format!("{} is a copy of {original}, and was left out", input.name);
        collector.lose(LossCode::Duplicate, reason, is_copy.into(), "");
        !is_copy
    });
}

fn content_hash(mut content: impl Read) -> io::Result<u64> {
    const CHUNK_LEN: u64 = 1 << 16;
    let mut hasher = DefaultHasher::new();
    let mut chunk = Vec::new();
    while content.by_ref().take(CHUNK_LEN).read_to_end(&mut chunk)? > 0 {
        hasher.write(&chunk);
        chunk.clear();
    }
    Ok(hasher.finish())
}
