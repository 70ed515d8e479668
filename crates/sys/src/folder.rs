//! Lists folders without the C library, whose `opendir` calls `malloc` and so gives a thread an
//! arena of 64 MB.

use std::path::Path;

use rustix::fs::{self, Dir, Mode, OFlags};

/// Lists the names in `folder` that are UTF-8, as all of lanescope's own are. A folder that cannot
/// be read has none.
pub fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let opened = fs::open(
        folder,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    );
    let entries = opened
        .and_then(Dir::new)
        .into_iter()
        .flatten()
        .map_while(Result::ok);
    let names = entries.filter_map(|entry| Some(entry.file_name().to_str().ok()?.to_owned()));
    names.filter(|name| name != "." && name != "..")
}
