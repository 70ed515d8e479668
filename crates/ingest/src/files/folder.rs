//! Chooses the files to read in a folder, and reports those that it leaves out.

use std::io;
use std::path::{Path, PathBuf};

use lanescope_model::LossCode;
use lanescope_otf2::Paths;

use super::{Input, duplicates, file_name, plain_name, unreadable};
use crate::collector::Collector;
use crate::formats::Format;
use crate::{Error, Result, rocprof, xla};

/// A file with one of these endings is read whatever its first bytes suggest.
const ENDINGS: [&str; 7] = [
    ".json", ".csv", ".tsv", ".sqlite", ".sqlite3", ".db", ".otf2",
];
/// Our export to rocprofv3's CSV has the rows of these files in its notes too, from where they are
/// read.
const CARRIED_IN_NOTES: [&str; 2] = ["memory_allocation_trace.csv", "counter_collection.csv"];

/// Returns the folder's entries in order, without the hidden ones.
pub fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = folder
        .read_dir()?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| !file_name(entry).starts_with('.') && !entry.ends_with("__MACOSX"));
    entries.sort();
    Ok(entries)
}

/// Returns the files of the folder that may be traces, with each recording once.
pub fn list(folder: &Path, collector: &mut Collector) -> Result<Vec<Input>> {
    // Without the permission to search a folder, its entries can be listed and none can be opened.
    if folder
        .join(".")
        .metadata()
        .is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
    {
        return Err(Error::NotSearchable(folder.into()));
    }
    let entries = entries(folder).map_err(unreadable(folder))?;
    // An OTF2 archive has a folder and a file of its own, and Score-P adds its profile and its
    // settings.
    let has_archive = entries.iter().any(|path| Paths::is_anchor(path));
    let is_rocprof_sys = entries
        .iter()
        .any(|path| rocprof::outputs::is_rocprof_sys(&file_name(path)));
    let is_xla = entries
        .iter()
        .any(|path| xla::outputs::is_recording(&file_name(path)));
    let has_our_notes = entries
        .iter()
        .any(|path| file_name(path).ends_with("lanescope_notes.csv"));

    let mut inputs = Vec::new();
    for path in &entries {
        let name = file_name(path).to_lowercase();
        let name = plain_name(&name);
        // These files only sum up or repeat the traces beside them.
        if ["_stats.csv", ".stats.csv", ".sysinfo.txt"]
            .iter()
            .any(|ending| name.ends_with(ending))
            || is_rocprof_sys && rocprof::outputs::is_digest(name)
            || is_xla && xla::outputs::is_digest(name)
            || has_our_notes && CARRIED_IN_NOTES.iter().any(|ending| name.ends_with(ending))
        {
            continue;
        }
        if path.is_file() && ENDINGS.iter().any(|ending| name.ends_with(ending)) {
            let input = Input::open(path)?;
            // rocprof v1 writes its results as a database and a table too.
            let is_twin = !input.looks_like_trace
                && input.foreign.is_some()
                && input.format != Format::Chrome;
            inputs.extend((!is_twin || !path.with_extension("json").is_file()).then_some(input));
            continue;
        }
        match Input::open(path).ok() {
            // The writers of these formats agree on no ending.
            Some(input) if matches!(input.format, Format::Perfetto | Format::XPlane) => inputs.push(input),
            _ if has_archive => {}
            // Nsight's report usually lies beside its export.
            Some(input) if input.foreign.is_some() && path.with_extension("sqlite").is_file() => {}
            Some(input) if input.foreign.is_some_and(|foreign| foreign.is_profile) => {
                report_left_out(&input, collector)
            }
            _ => collector.lose(
                LossCode::NotRead,
                "subfolders, and files with neither the ending nor the start of a trace, were not read"
                    .into(),
                1,
                "if one is a trace, give its own path",
            ),
        }
    }
    duplicates::drop_compressed_twins(&mut inputs, collector);
    rocprof::outputs::keep_one_of_each(&mut inputs, collector);
    xla::outputs::keep_one_of_each(&mut inputs, collector);
    duplicates::drop_copies(&mut inputs, collector);
    Ok(inputs)
}

pub fn report_left_out(input: &Input, collector: &mut Collector) {
    let (what, fix) = input
        .foreign
        .map_or(("no trace that lanescope reads", ""), |foreign| {
            (foreign.what, foreign.fix)
        });
    collector.lose(
        LossCode::NotRead,
        format!("{} is {what}, and was left out", input.name),
        1,
        fix,
    );
}
