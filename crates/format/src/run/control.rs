//! `run.control`, through which another shell steers a live run. Agents read it as they save, and
//! answer in the status of their lane.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use lanescope_sys::bytes_at;
use lanescope_sys::file::write_all_at;
use lanescope_sys::stack_text::StackPath;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

pub const FILE_NAME: &str = "run.control";
const LEN: usize = 16;

/// The state that the commands so far have asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Control {
    /// Counts the commands.
    pub serial: u32,
    /// The `serial` of the last pause or resume, or 0 if there has been none.
    pub switched_at: u32,
    pub paused: bool,
}

impl Control {
    /// What a lane's status says once its process has obeyed, and has saved all that came before.
    pub fn answer(&self) -> u8 {
        (self.serial % 64) as u8
    }

    /// Returns `None` if there is no such file, or it is being written. This uses no heap, whose
    /// lock a waiting writer may hold.
    pub fn read(run: &Path) -> Option<Self> {
        let path = StackPath::of(&[run.as_os_str().as_bytes(), b"/", FILE_NAME.as_bytes()]);
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = rustix::fs::open(path.as_c_str()?, flags, Mode::empty()).ok()?;
        let mut bytes = [0; LEN];
        rustix::io::read(file, &mut bytes).ok()?;
        let [serial, switched_at, paused, crc] =
            [0, 4, 8, 12].map(|at| u32::from_le_bytes(bytes_at(&bytes, at)));
        (crc == crc32fast::hash(&bytes[..12])).then_some(Self {
            serial,
            switched_at,
            paused: paused == 1,
        })
    }

    /// Rewrites the file in place. An NFS client checks a file's contents at each open, but might
    /// not notice a rename.
    pub fn write(&self, run: &Path) -> Result<(), Errno> {
        let fields = [self.serial, self.switched_at, self.paused.into()].map(u32::to_le_bytes);
        let bytes = [
            fields.as_flattened(),
            &crc32fast::hash(fields.as_flattened()).to_le_bytes(),
        ]
        .concat();
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        write_all_at(
            rustix::fs::open(run.join(FILE_NAME), flags, Mode::from(0o666))?.as_fd(),
            &bytes,
            0,
        )
    }
}
