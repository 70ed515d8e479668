//! `seed CORPUS [TRACE...]` fills a corpus with the kept runs, their exports, and any further traces.

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let mut paths = std::env::args_os().skip(1).map(PathBuf::from);
    let corpus = paths.next().ok_or(std::io::ErrorKind::InvalidInput)?;
    let further =
        paths.filter_map(|path| Some(("further".into(), lanescope_fuzz::pack(&path).ok()?)));
    lanescope_fuzz::seeds()
        .into_iter()
        .chain(further)
        .try_for_each(|(kind, case)| {
            let folder = corpus.join(if kind == "run" { "runs" } else { "imports" });
            std::fs::create_dir_all(&folder)?;
            std::fs::write(
                folder.join(format!("{kind}-{:08x}", crc32fast::hash(&case))),
                case,
            )
        })
}
