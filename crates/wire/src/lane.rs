//! The lane file, one per process image: a fixed preamble, the image's identity, then blocks.
//!
//! The status is the only part that is ever rewritten. It sits in space that the file already has, so it
//! can tell of a full disk.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::time::{ClockPair, Nanos, Ticks};
use crate::{FORMAT_VERSION, bytes_at};

/// The first of these that holds a number gives a process's rank.
pub const RANK_VARIABLES: [&str; 5] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

pub const EXTENSION: &str = "lane";
const MAGIC: [u8; 8] = *b"LANESCOP";
const STATUS_OFFSET: usize = 20;
const STATUS_LEN: usize = 44;
/// The bytes before the identity.
pub const PREAMBLE_LEN: usize = STATUS_OFFSET + STATUS_LEN;
const MAX_IDENTITY_LEN: usize = 1 << 20;
/// A longer command line is cut, and its last word is then `...`.
const MAX_COMMAND_BYTES: usize = 64 << 10;

/// Who a process image is. An image lasts from a fork or exec to the next exec or the end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub run_id: u64,
    pub host: String,
    /// Processes with one boot id share a monotonic clock.
    pub boot_id: String,
    pub pid: u32,
    pub parent_pid: u32,
    /// The kernel's start time of the process, which exec keeps and a reused pid does not.
    pub birth: u64,
    pub rank: Option<u32>,
    pub command: Vec<Vec<u8>>,
    pub start: ClockPair,
    pub start_since_unix_epoch: Nanos,
    pub paused: bool,
}

impl Identity {
    /// The calling process, on the monotonic clock.
    pub fn of_this_process(run_id: u64, words: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let mut command = Vec::new();
        let mut room = MAX_COMMAND_BYTES;
        for word in words {
            let Some(left) = room.checked_sub(word.len() + 1) else {
                command.push(b"...".to_vec());
                break;
            };
            room = left;
            command.push(word);
        }
        let mut identity = Self {
            run_id,
            host: host_name(),
            boot_id: boot_id(),
            rank: RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()),
            command,
            ..Self::default()
        };
        identity.begin_now();
        identity
    }

    /// Refreshes what a fork changes.
    pub fn begin_now(&mut self) {
        self.pid = rustix::process::getpid().as_raw_pid() as u32;
        self.parent_pid = rustix::process::Pid::as_raw(rustix::process::getppid()) as u32;
        self.birth = birth_of("self").unwrap_or(0);
        let nanos = Nanos::now();
        self.start = ClockPair { ticks: Ticks(nanos.0 as u64), nanos };
        self.start_since_unix_epoch = Nanos::since_unix_epoch();
    }

    /// The file's name without its extension: unique in a run, even across hosts.
    pub fn file_stem(&self) -> String {
        format!("{}-{}-{}", self.host, self.pid, self.start.nanos.0)
    }

    /// Whether the process is alive, as far as this host can tell.
    pub fn is_running(&self) -> bool {
        self.boot_id == boot_id() && birth_of(&self.pid.to_string()) == Some(self.birth)
    }

    /// The whole of a new lane file.
    pub fn encode_file(&self, mut status: Status) -> Vec<u8> {
        let identity = postcard::to_stdvec(self).unwrap_or_default();
        status.length = (PREAMBLE_LEN + identity.len()) as u64;
        let fields =
            [FORMAT_VERSION, identity.len() as u32, crc32fast::hash(&identity)].map(u32::to_le_bytes);
        [&MAGIC, fields.as_flattened(), &status.encode(), &identity].concat()
    }
}

/// The host's name, made safe for a file name.
pub fn host_name() -> String {
    let safe = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    rustix::system::uname().nodename().to_string_lossy().replace(|c| !safe(c), "_")
}

fn read_proc(path: &str) -> Option<String> {
    use rustix::fs::{Mode, OFlags};
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut bytes = [0; 1024];
    let len = rustix::io::read(file, &mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes[..len]).into_owned())
}

fn boot_id() -> String {
    read_proc("/proc/sys/kernel/random/boot_id").map_or_else(host_name, |id| id.trim().to_owned())
}

/// `None` for a process that has ended, even if it is still a zombie.
fn birth_of(process: &str) -> Option<u64> {
    let stat = read_proc(&format!("/proc/{process}/stat"))?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    fields.nth(18)?.parse().ok()
}

/// What a reader may be missing, as of the last save.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backlog {
    /// Nothing: the image has no pool, or the pool was saved to its end.
    #[default]
    None,
    /// Whatever is in a pool that can be salvaged on its host.
    InNamedPool,
    /// Whatever is in a pool that dies with its process.
    InAnonymousPool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Bytes of the file that hold whole blocks. A shorter file was cut.
    pub length: u64,
    pub last_seen: Nanos,
    /// The last salvaged event, which may be later than `last_seen`; else 0.
    pub last_salvaged: Ticks,
    /// Events that could not be saved.
    pub dropped: u64,
    /// Why, as an `errno`; 0 if no save has failed.
    pub error: i32,
    /// Children and notes that could not reach the run, up to 255.
    pub unreported: u8,
    pub exit: Option<u8>,
    pub backlog: Backlog,
}

impl Status {
    fn encode(&self) -> [u8; STATUS_LEN] {
        let mut bytes = [0; STATUS_LEN];
        bytes[0..8].copy_from_slice(&self.length.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.last_seen.0.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.dropped.to_le_bytes());
        bytes[24..28].copy_from_slice(&self.error.to_le_bytes());
        bytes[28..31].copy_from_slice(&[
            self.exit.is_some().into(),
            self.exit.unwrap_or(0),
            self.backlog as u8,
        ]);
        bytes[31] = self.unreported;
        bytes[32..40].copy_from_slice(&self.last_salvaged.0.to_le_bytes());
        let crc = crc32fast::hash(&bytes[..40]);
        bytes[40..].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        (crc32fast::hash(&bytes[..40]).to_le_bytes() == bytes[40..]).then(|| Self {
            length: u64::from_le_bytes(bytes_at(bytes, 0)),
            last_seen: Nanos(i64::from_le_bytes(bytes_at(bytes, 8))),
            last_salvaged: Ticks(u64::from_le_bytes(bytes_at(bytes, 32))),
            dropped: u64::from_le_bytes(bytes_at(bytes, 16)),
            error: i32::from_le_bytes(bytes_at(bytes, 24)),
            unreported: bytes[31],
            exit: (bytes[28] == 1).then_some(bytes[29]),
            backlog: match bytes[30] {
                0 => Backlog::None,
                1 => Backlog::InNamedPool,
                _ => Backlog::InAnonymousPool,
            },
        })
    }

    pub fn write_to(&self, lane: BorrowedFd) -> Result<(), Errno> {
        write_all_at(lane, &self.encode(), STATUS_OFFSET as u64)
    }
}

/// The fixed start of a lane file. Each part stands or falls alone.
pub struct Preamble {
    pub version: u32,
    /// `None` if implausible.
    pub identity_len: Option<usize>,
    identity_crc: u32,
    pub status: Option<Status>,
}

impl Preamble {
    /// `None` unless the bytes start as a lane file does.
    pub fn decode(bytes: &[u8; PREAMBLE_LEN]) -> Option<Self> {
        let field = |offset| u32::from_le_bytes(bytes_at(bytes, offset));
        bytes.starts_with(&MAGIC).then(|| Self {
            version: field(8),
            identity_len: Some(field(12) as usize).filter(|len| *len <= MAX_IDENTITY_LEN),
            identity_crc: field(16),
            status: Status::decode(&bytes[STATUS_OFFSET..]),
        })
    }

    pub fn decode_identity(&self, bytes: &[u8]) -> Option<Identity> {
        postcard::from_bytes(bytes).ok().filter(|_| crc32fast::hash(bytes) == self.identity_crc)
    }
}

/// Fails where growing a file to `len` would raise SIGXFSZ.
pub fn check_file_size_limit(len: u64) -> Result<(), Errno> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len > limit => Err(Errno::FBIG),
        _ => Ok(()),
    }
}

pub fn write_all_at(file: BorrowedFd, mut bytes: &[u8], mut offset: u64) -> Result<(), Errno> {
    check_file_size_limit(offset + bytes.len() as u64)?;
    while !bytes.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::pwrite(file, bytes, offset))? {
            0 => return Err(Errno::NOSPC),
            written => {
                bytes = &bytes[written..];
                offset += written as u64;
            }
        }
    }
    Ok(())
}
