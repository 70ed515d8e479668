//! Works out a run's processes from the heads of its lane files and from its notes. No event is decoded.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use lanescope_wire::FORMAT_VERSION;
use lanescope_wire::lane::{Backlog, Identity, PREAMBLE_LEN, Preamble, Status};
use lanescope_wire::note::{self, Fact, Note};
use rustc_hash::FxHashMap;

use super::clock::{Clock, TIME_LIMIT};
use super::{COPY_AGAIN, Losses, read_small};
use crate::{ClockOffsets, Error, Process, ProcessId, Result, text};

/// A process that died is known to have lived until its last save, and cannot have outlived that by more
/// than this. Within that, its parent's word is taken.
const MAX_UNSEEN_NS: i64 = 1_000_000_000;

/// One lane file.
pub struct Image {
    pub path: PathBuf,
    pub identity: Identity,
    /// `None` if damaged.
    pub status: Option<Status>,
    pub first_block: u64,
    pub file_len: u64,
    /// From this image's monotonic clock to the trace's.
    pub offset_ns: i64,
}

impl Image {
    /// `None` if the file's head is damaged. The manifest's version, which is checked already, outranks the file's.
    pub fn read(path: &Path, version_is_known: bool) -> Result<Option<Self>> {
        let mut file = File::open(path).map_err(Error::reading(path))?;
        let mut bytes = [0; PREAMBLE_LEN];
        let Some(preamble) = file.read_exact(&mut bytes).ok().and_then(|()| Preamble::decode(&bytes)) else {
            return Ok(None);
        };
        // After the status, so that a live file is never shorter than its status says.
        let file_len = file.metadata().map_err(Error::reading(path))?.len();
        let mut bytes = vec![0; preamble.identity_len.unwrap_or(0)];
        let identity = file.read_exact(&mut bytes).ok().and_then(|()| preamble.decode_identity(&bytes));
        let is_plausible = |identity: &Identity| {
            (0..TIME_LIMIT).contains(&identity.start.nanos.0) && identity.start_since_unix_epoch.0 >= 0
        };
        if preamble.version > FORMAT_VERSION && !version_is_known {
            return Err(Error::Newer { path: path.into(), version: preamble.version.into() });
        }
        Ok(identity.filter(is_plausible).map(|identity| Self {
            path: path.into(),
            identity,
            status: preamble.status,
            first_block: (PREAMBLE_LEN + bytes.len()) as u64,
            file_len,
            offset_ns: 0,
        }))
    }

    pub fn missing_bytes(&self) -> u64 {
        self.status.map_or(0, |status| status.length.saturating_sub(self.file_len))
    }

    fn has_blocks(&self) -> bool {
        self.file_len > self.first_block
    }

    fn is_blank(&self) -> bool {
        let is_whole = |status: Status| {
            status.length == self.first_block && status.dropped == 0 && status.backlog == Backlog::None
        };
        !self.has_blocks() && self.status.is_some_and(is_whole)
    }

    /// When the monotonic clock read 0, since the Unix epoch.
    pub fn boot_ns(&self) -> i64 {
        (self.identity.start_since_unix_epoch.0 - self.identity.start.nanos.0).min(3 * TIME_LIMIT)
    }

    fn start_ns(&self) -> i64 {
        self.identity.start.nanos.0 + self.offset_ns
    }

    /// The last time at which the image is known to have been alive, and which its events reach.
    fn last_known_ns(&self) -> io::Result<i64> {
        let status =
            self.status.filter(|status| self.missing_bytes() == 0 && status.last_seen.0.abs() < TIME_LIMIT);
        let mut last_ns = status.map_or(self.start_ns(), |status| status.last_seen.0 + self.offset_ns);
        if self.has_blocks()
            && status.is_none_or(|status| status.last_salvaged.0 > 0 || status.length < self.file_len)
        {
            let mut clock = Clock::read(self)?;
            last_ns = last_ns.max(clock.last_ns()).max(clock.nanos(status.unwrap_or_default().last_salvaged));
        }
        Ok(last_ns.max(self.start_ns()))
    }
}

/// The processes in order of their start, each with its image.
pub fn read_lanes<'a>(
    paths: impl Iterator<Item = &'a PathBuf>,
    run_id: Option<u64>,
    wall_clock: bool,
    losses: &mut Losses,
) -> Result<(Vec<Process>, Vec<Image>, ClockOffsets)> {
    let mut images = Vec::new();
    for path in paths {
        match Image::read(path, run_id.is_some())? {
            Some(image) if run_id.is_none_or(|id| id == image.identity.run_id) => images.push(image),
            Some(_) => losses.add(
                None,
                "lane files of another run are in this folder, and were left out",
                1,
                "move them away",
            ),
            None if path.metadata().is_ok_and(|file| file.len() == 0) => {
                let reason = "processes could not write their lane file, or were killed as they began";
                losses.add(None, reason, 1, "check that the run's disk has room");
            }
            None => losses.add(
                None,
                "lane files have a damaged head, so their processes are missing",
                1,
                COPY_AGAIN,
            ),
        }
    }
    let offsets = align_clocks(&mut images, wall_clock);
    images.sort_by_key(Image::start_ns);

    let mut rows: Vec<(Process, Image)> = Vec::new();
    let mut latest: FxHashMap<(String, u32), usize> = FxHashMap::default();
    for mut image in images {
        let Identity { host, pid, parent_pid, rank, birth, .. } = image.identity.clone();
        let command = std::mem::take(&mut image.identity.command);
        let mut process = Process {
            id: ProcessId(rows.len() as u32),
            parent: latest.get(&(host.clone(), parent_pid)).map(|index| ProcessId(*index as u32)),
            host,
            pid,
            rank,
            command: text::command_line(command.iter().map(Vec::as_slice)),
            start_ns: image.start_ns(),
            end_ns: image.last_known_ns().map_err(Error::reading(&image.path))?,
            exit: image.status.and_then(|status| status.exit),
        };
        let key = (process.host.clone(), pid);
        if let Some(before_exec) =
            latest.get(&key).map(|index| &mut rows[*index]).filter(|row| row.1.identity.birth == birth)
        {
            process.parent = before_exec.0.parent;
            // A fork that only went on to exec, or a wrapper script, is no row of its own.
            if before_exec.1.is_blank() {
                *before_exec =
                    (Process { id: before_exec.0.id, start_ns: before_exec.0.start_ns, ..process }, image);
                continue;
            }
            before_exec.0.end_ns = before_exec.0.end_ns.max(process.start_ns);
        }
        latest.insert(key, rows.len());
        rows.push((process, image));
    }
    let (processes, images) = rows.into_iter().unzip();
    Ok((processes, images, offsets))
}

/// The trace's clock is the monotonic clock of the host that started first. Others are set by the wall clock.
/// With `wall_clock`, all of it is then moved by one amount, so a step of the wall clock changes no duration.
fn align_clocks(images: &mut [Image], wall_clock: bool) -> ClockOffsets {
    images.sort_by_key(|image| image.identity.start_since_unix_epoch);
    let mut boot_times = FxHashMap::default();
    let first_boot_ns = images.first().map_or(0, Image::boot_ns);
    let shift_ns = if wall_clock { first_boot_ns } else { 0 };
    for image in images {
        let boot_ns = *boot_times.entry(image.identity.boot_id.clone()).or_insert(image.boot_ns());
        image.offset_ns = (boot_ns - first_boot_ns).clamp(-TIME_LIMIT, TIME_LIMIT) + shift_ns;
    }
    ClockOffsets { monotonic_ns: -shift_ns, wall_ns: first_boot_ns - shift_ns }
}

pub fn apply_notes<'a>(
    paths: impl Iterator<Item = &'a PathBuf>,
    processes: &mut [Process],
    images: &[Image],
    losses: &mut Losses,
) {
    let mut by_pid: FxHashMap<(&str, u32), Vec<usize>> = FxHashMap::default();
    for (index, image) in images.iter().enumerate() {
        by_pid.entry((&image.identity.host, image.identity.pid)).or_default().push(index);
    }
    for path in paths {
        let bytes = read_small(path, note::MAX_BYTES).unwrap_or_default();
        let Some(note) = Note::decode(&bytes) else {
            losses.add(
                None,
                "notes of an exit or a loss could not be written or read",
                1,
                "check that the run's disk has room",
            );
            continue;
        };
        let time_for = |index: usize| note.time.0.clamp(0, TIME_LIMIT) + images[index].offset_ns;
        let mut candidates = by_pid.get(&(note.host, note.pid)).into_iter().flatten().copied();
        let subject = candidates.rfind(|index| processes[*index].start_ns <= time_for(*index));
        match (note.fact, subject) {
            (Fact::Exit(status), Some(index)) if processes[index].exit.is_none() => {
                let process = &mut processes[index];
                let limit =
                    if images[index].has_blocks() { process.end_ns + MAX_UNSEEN_NS } else { i64::MAX };
                (process.exit, process.end_ns) = (Some(status), time_for(index).clamp(process.end_ns, limit));
            }
            (Fact::Exit(_), _) => {}
            (Fact::Loss { reason, fix }, _) => {
                let process = subject.map(|index| processes[index].id);
                losses.add(process, &text::from_bytes(reason.0), 1, &text::from_bytes(fix.0));
            }
        }
    }
}

/// Reports what each lane file's status says is not in it.
pub fn check_completeness(processes: &[Process], images: &[Image], losses: &mut Losses) {
    let mut last_images = FxHashMap::default();
    for (process, image) in processes.iter().zip(images) {
        last_images.insert((&process.host, process.pid, image.identity.birth), process.id);
    }
    for (process, image) in processes.iter().zip(images) {
        let mut add = |reason: &str, count, fix: &str| losses.add(Some(process.id), reason, count, fix);
        let Some(status) = image.status else {
            add(
                "the lane file's status is damaged, so it is not known whether the file is whole",
                1,
                COPY_AGAIN,
            );
            continue;
        };
        add("bytes are missing from the end of the lane file", image.missing_bytes(), COPY_AGAIN);
        add(
            "children, or notes of a loss, could not reach the run, as after setuid or chroot or with no free descriptor",
            status.unreported.into(),
            "start `lanescope record` after the switch, or raise ulimit -n",
        );
        match status.error {
            0 => add("events from deeply nested signal handlers were dropped", status.dropped, ""),
            error => add(
                &format!("events could not be written to the run: {}", io::Error::from_raw_os_error(error)),
                status.dropped,
                "record to a disk with room and no file size limit (-o), or record less (--python off, --paused)",
            ),
        }
        let was_replaced = last_images[&(&process.host, process.pid, image.identity.birth)] != process.id;
        match status.backlog {
            Backlog::None => {}
            _ if !was_replaced && image.identity.is_running() => {
                add(
                    "the process is still running, so its latest events are not here yet",
                    1,
                    "read the run again later",
                );
            }
            // An exec saves first, so all is there but what other threads did at that very moment.
            _ if was_replaced && status.error == 0 => {}
            Backlog::InNamedPool => add(
                "the process ended without saving, and its buffer was not salvaged: up to its last second is missing",
                1,
                &format!(
                    "run `lanescope report` on this run on {}, as the user who recorded it",
                    process.host
                ),
            ),
            Backlog::InAnonymousPool => add(
                "the process ended without saving, and its buffer died with it: up to its last second is missing",
                1,
                "make 140 MB free in /dev/shm or TMPDIR, where a buffer outlives its process",
            ),
        }
    }
}
