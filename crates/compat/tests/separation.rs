//! The stand-ins configure general mechanisms, so what runs inside the program never names them.

use std::fs;
use std::path::Path;

const CRATES: [&str; 5] = ["agent", "format", "knowledge", "launch", "sys"];
const NAMES: [&str; 9] = [
    "pti_enable",
    "rocprof-sys",
    "rocprof_sys",
    "rocprofsys",
    "rocprofv3",
    "score-p",
    "scorep",
    "timemory",
    "ze_tracer",
];

/// Adds a line to `found` for each of the names in each file under `path`.
fn search(path: &Path, found: &mut Vec<String>) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            search(&entry.unwrap().path(), found);
        }
    } else {
        let text = fs::read_to_string(path).unwrap().to_lowercase();
        let names = NAMES.into_iter().filter(|name| text.contains(name));
        found.extend(names.map(|name| format!("{}: {name}", path.display())));
    }
}

#[test]
fn the_recording_side_names_no_stand_in() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut found = Vec::new();
    for name in CRATES {
        search(&crates.join(name).join("src"), &mut found);
    }
    assert!(found.is_empty(), "{found:#?}");
}
