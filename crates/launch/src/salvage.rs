//! Saves the pools of dead processes to their runs, and removes them. Safe at any time, and from
//! several processes at once: a pool is touched only under the lock that its owner held.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use lanescope_format::pool::saver::{Saver, Tail};
use lanescope_format::pool::{self, Mapping};
use lanescope_format::run::lane::{self, LaneHeader};
use lanescope_format::run::manifest::{self, Manifest};
use lanescope_format::run::parts::LaneParts;
use lanescope_sys::processes;
use rustix::io::Errno;

/// A pool whose run is not where it was may belong to one that was moved, and is kept this long for
/// that.
const KEEP_ORPHANS: Duration = Duration::from_secs(24 * 60 * 60);

/// How long to wait for a killed process. It keeps its lock until the kernel has freed its memory,
/// or for ever in a driver that hangs.
const WAIT_FOR_THE_DYING: Duration = Duration::from_secs(10);
/// How long to wait for another salvager. This is shorter, since a live owner in another pid
/// namespace looks the same.
const WAIT_FOR_A_SALVAGER: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(5);

pub(crate) fn read_manifest(run: &Path) -> Option<Manifest> {
    let path = Some(run.join(manifest::FILE_NAME)).filter(|path| path.is_file())?;
    let manifest: Manifest =
        serde_json::from_reader(io::BufReader::new(File::open(path).ok()?.take(1 << 20))).ok()?;
    (manifest.format == manifest::FORMAT_NAME).then_some(manifest)
}

fn pools(spare_folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let shared = Path::new(pool::SHARED_FOLDER);
    let folders = [
        Some(shared),
        Some(spare_folder).filter(|folder| *folder != shared),
    ]
    .into_iter()
    .flatten();
    let is_pool = |name: &str| name.starts_with(prefix) && name.ends_with(pool::FILE_SUFFIX);
    let entries = folders.flat_map(fs::read_dir).flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_pool))
        .map(|entry| entry.path())
        .collect()
}

/// Salvages the pools that the run in `folder` has left on this host, and waits for those that are
/// about to be free. What could not be salvaged is not an error: the lane file says so, and readers
/// pass that on.
pub fn salvage(folder: &Path) {
    salvage_with_grace(folder, Duration::ZERO);
}

/// Does what [`salvage`] does, but gives even a process that still runs the time `grace` to end.
pub(crate) fn salvage_with_grace(folder: &Path, grace: Duration) {
    let start = Instant::now();
    let is_awaited =
        |lane: &PathBuf| start.elapsed() < grace || start.elapsed() < patience_with(lane);
    while salvage_free_pools(folder).iter().any(is_awaited) {
        std::thread::sleep(POLL);
    }
}

/// How long to wait for the lock on the pool of this lane file.
fn patience_with(lane: &Path) -> Duration {
    let Some(owner) = File::open(lane)
        .ok()
        .and_then(|file| LaneHeader::read(file)?.identity)
    else {
        return Duration::ZERO;
    };
    // This is asked first, so that a process which ends in between is not taken for one that runs
    // on.
    let is_dying = processes::is_dying(owner.pid);
    match (owner.is_running(), is_dying) {
        (true, true) => WAIT_FOR_THE_DYING,
        (true, false) => Duration::ZERO,
        (false, _) => WAIT_FOR_A_SALVAGER,
    }
}

/// Salvages the run's pools that are not locked, without waiting. Returns the lane files of those
/// that are.
pub(crate) fn salvage_free_pools(folder: &Path) -> Vec<PathBuf> {
    let mut locked = Vec::new();
    let Some((id, manifest)) = read_manifest(folder)
        .filter(|manifest| !manifest.snapshot)
        .and_then(|manifest| Some((manifest.run_id()?, manifest)))
    else {
        return locked;
    };
    for path in pools(
        Path::new(&manifest.spare_pool_folder),
        &pool::file_prefix(id),
    ) {
        match Mapping::open_abandoned(&path) {
            Ok(Some(mapping)) => {
                let (home, inode) = mapping.pool().home();
                let lane = folder.join(home.file_name().unwrap_or_default());
                // A copy of a run must not take the pool from the original. A run that was moved
                // may.
                if has_inode(&lane, inode) || !home.exists() {
                    let _ = save(&mapping, &path, &lane);
                }
            }
            Err(Errno::WOULDBLOCK) => {
                let stem = pool::lane_stem(id, &path);
                locked.extend(stem.map(|stem| folder.join(format!("{stem}.{}", lane::EXTENSION))));
            }
            _ => {}
        }
    }
    locked
}

/// Salvages what this user's earlier runs left, when their launchers were killed with them.
pub fn sweep_other_runs(spare_folder: &Path) {
    for path in pools(spare_folder, pool::FILE_PREFIX) {
        if let Ok(Some(mapping)) = Mapping::open_abandoned(&path) {
            let (home, inode) = mapping.pool().home();
            let is_old = || {
                path.metadata()
                    .and_then(|file| file.modified())
                    .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KEEP_ORPHANS))
            };
            if has_inode(home, inode) {
                let _ = save(&mapping, &path, home);
            } else if is_old() {
                let _ = fs::remove_file(&path);
            }
        }
    }
}

fn has_inode(path: &Path, inode: u64) -> bool {
    path.metadata().is_ok_and(|file| file.ino() == inode)
}

fn save(mapping: &Mapping, pool_path: &Path, lane: &Path) -> io::Result<()> {
    let pool = mapping.pool();
    let open = |path: &Path| File::options().write(true).open(path);
    let identity = LaneHeader::read(File::open(lane)?).and_then(|head| head.identity);
    let parts = identity
        .map(|identity| LaneParts::new(lane.parent().unwrap_or(lane), &identity))
        .unwrap_or_default();
    // The process may have died between making a part at the lane's end and saying so in its pool.
    let (tail, start) = match (open(&parts.part_path(pool.lane_length())), pool.last_part()) {
        (Ok(part), _) => (part, pool.lane_length()),
        (Err(_), 0) => (open(lane)?, 0),
        (Err(_), offset) => (open(&parts.part_path(offset))?, offset),
    };
    Saver::new()?.salvage(
        pool,
        open(lane)?.as_fd(),
        Tail {
            file: tail.as_fd(),
            start,
        },
    )?;
    fs::remove_file(pool_path)
}
