//! How much may still be written to a file system.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

/// The size of a file system. One that keeps a quota for a folder reports the quota's figures.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    /// What a user without privileges may still write.
    pub free_bytes: u64,
}

impl Space {
    /// Measures the file system that holds `folder`. Returns `None` if it states no size.
    pub fn of(folder: impl rustix::path::Arg) -> Result<Option<Self>, Errno> {
        let space = rustix::fs::statvfs(folder)?;
        let bytes = |blocks: u64| blocks.saturating_mul(space.f_frsize);
        Ok((space.f_blocks > 0).then(|| Self {
            total_bytes: bytes(space.f_blocks),
            free_bytes: bytes(space.f_bavail),
        }))
    }
}

/// The bytes that the quotas of the user and their group still allow in `folder`. Returns `None` if
/// there is no quota or the kernel does not tell: it does only for local disks, from Linux 5.14.
pub fn quota_left(folder: &Path) -> Option<u64> {
    const USER: i32 = 0;
    const GROUP: i32 = 1;
    const LIMIT_UNIT_BYTES: u64 = 1024;
    let folder = File::open(folder).ok()?;
    let left = |(kind, id): (i32, u32)| {
        // SAFETY: zeros are a valid `dqblk`, and the kernel writes no more than one.
        let quota = unsafe {
            let mut quota: libc::dqblk = std::mem::zeroed();
            let command = libc::QCMD(libc::Q_GETQUOTA, kind);
            (libc::syscall(
                libc::SYS_quotactl_fd,
                folder.as_raw_fd(),
                command,
                id,
                &raw mut quota,
            ) == 0)
                .then_some(quota)?
        };
        let limit = [quota.dqb_bsoftlimit, quota.dqb_bhardlimit]
            .into_iter()
            .filter(|limit| *limit > 0)
            .min()?;
        Some(
            limit
                .saturating_mul(LIMIT_UNIT_BYTES)
                .saturating_sub(quota.dqb_curspace),
        )
    };
    [(USER, geteuid().as_raw()), (GROUP, getegid().as_raw())]
        .into_iter()
        .filter_map(left)
        .min()
}
