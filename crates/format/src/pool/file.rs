//! The file behind a pool.
//!
//! The process holds a `flock` on it for as long as it lives. The mapping keeps that lock, so no
//! descriptor stays open, and whoever can take the lock knows that the owner has died or called
//! exec.

use std::cell::UnsafeCell;
use std::ffi::{CStr, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{POOL_BYTES, Pool};

pub const SHARED_FOLDER: &str = "/dev/shm";
pub const FILE_PREFIX: &str = "lanescope-";
pub const FILE_SUFFIX: &str = ".pool";
/// Marks a pool as complete. The last byte is the version of the pool's layout.
const MAGIC: u64 = u64::from_le_bytes(*b"LSPOOL\0\x02");
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Says which lane file a pool belongs to.
#[repr(C)]
pub(super) struct Home {
    /// This is stored last, so a pool that has it is complete.
    magic: AtomicU64,
    inode: AtomicU64,
    path: StoredPath<4096>,
    /// The folder of the pool's own file, which is asked for room as the pool grows.
    folder: StoredPath<512>,
}

impl Home {
    /// The folder of the pool's own file, or `None` if it has no file.
    pub fn folder(&self) -> Option<&CStr> {
        Some(self.folder.get()).filter(|folder| !folder.is_empty())
    }
}

/// A path that is written once, before its pool is shared. One that does not fit reads as empty.
#[repr(C)]
struct StoredPath<const BYTES: usize>(UnsafeCell<[u8; BYTES]>);

impl<const BYTES: usize> StoredPath<BYTES> {
    /// # Safety
    /// Nothing else may refer to the pool yet.
    unsafe fn set(&self, path: &[u8]) {
        // SAFETY: nothing else refers to the pool, so this is the only reference to the bytes.
        let room = unsafe { &mut *self.0.get() };
        room.iter_mut().zip(path).for_each(|(to, from)| *to = *from);
    }

    fn get(&self) -> &CStr {
        // SAFETY: the bytes no longer change once the pool is shared.
        CStr::from_bytes_until_nul(unsafe { &*self.0.get() }).unwrap_or_default()
    }
}

#[cfg(test)]
impl Default for Home {
    fn default() -> Self {
        Self {
            magic: 0.into(),
            inode: 0.into(),
            path: StoredPath([0; _].into()),
            folder: StoredPath([0; _].into()),
        }
    }
}

/// The folder that pools go to when [`SHARED_FOLDER`] has no room.
pub fn spare_folder() -> std::path::PathBuf {
    let is_fit = |folder: &std::path::PathBuf| {
        folder.is_absolute() && folder.to_str().is_some_and(|text| !text.contains(':'))
    };
    Some(std::env::temp_dir())
        .filter(is_fit)
        .unwrap_or_else(|| "/tmp".into())
}

/// The start of the names of all pools of one run.
pub fn file_prefix(run_id: u64) -> String {
    format!("{FILE_PREFIX}{run_id:016x}-")
}

pub fn file_name(run_id: u64, lane_stem: &str) -> String {
    format!("{}{lane_stem}{FILE_SUFFIX}", file_prefix(run_id))
}

/// Recovers the lane's stem from a path that ends in a [`file_name`].
pub fn lane_stem(run_id: u64, pool: &Path) -> Option<&str> {
    pool.file_name()?
        .to_str()?
        .strip_prefix(&file_prefix(run_id))?
        .strip_suffix(FILE_SUFFIX)
}

/// A pool in this process's memory, unmapped on drop.
pub struct Mapping(NonNull<Pool>);

impl Mapping {
    /// Makes a pool in a new, sparse file, of which only the base chunks take room.
    pub fn create(path: &Path) -> Result<Self, Errno> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        loop {
            let file = fs::open(path, flags, Mode::from(0o600))?;
            let locked =
                rustix::io::retry_on_intr(|| fs::flock(&file, FlockOperation::LockExclusive));
            if locked.is_ok() && fs::fstat(&file)?.st_nlink == 0 {
                // A salvager came between the open and the lock, and took the file for abandoned.
                continue;
            }
            return locked
                .and_then(|()| fs::ftruncate(&file, POOL_BYTES as u64))
                .and_then(|()| Self::map(&file)?.prepare(path.parent()))
                .inspect_err(|_| _ = fs::unlink(path));
        }
    }

    /// Makes a pool with no file, which cannot be salvaged.
    pub fn anonymous() -> Result<Self, Errno> {
        // SAFETY: a new mapping at an address of the kernel's choice.
        Self::at(unsafe {
            mm::mmap_anonymous(ptr::null_mut(), POOL_BYTES, READ_WRITE, MapFlags::PRIVATE)
        }?)?
        .prepare(None)
    }

    fn prepare(self, folder: Option<&Path>) -> Result<Self, Errno> {
        // SAFETY: the advice changes no byte. Without it, the first touch could take a huge page.
        let _ = unsafe { mm::madvise(self.0.as_ptr().cast(), POOL_BYTES, Advice::LinuxNoHugepage) };
        self.pool().allocate_base()?;
        // SAFETY: the pool is new.
        unsafe {
            self.pool()
                .home
                .folder
                .set(folder.unwrap_or(Path::new("")).as_os_str().as_bytes())
        };
        Ok(self)
    }

    /// Opens a pool of this user whose owner is gone, and keeps other salvagers out. A file that
    /// its owner never finished making holds nothing, and gives `None`.
    pub fn open_abandoned(path: &Path) -> Result<Option<Self>, Errno> {
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = fs::open(path, flags, Mode::empty())?;
        if fs::fstat(&file)?.st_uid != rustix::process::geteuid().as_raw() {
            return Err(Errno::PERM);
        }
        fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
        let stat = fs::fstat(&file)?;
        if stat.st_nlink == 0 {
            return Err(Errno::NOENT);
        }
        let mut magic = [0; 8];
        rustix::io::pread(&file, &mut magic, 0)?;
        match u64::from_le_bytes(magic) {
            0 => fs::unlink(path).map(|()| None),
            MAGIC if stat.st_size as usize == POOL_BYTES => Self::map(&file).map(Some),
            _ => Err(Errno::NOTSUP),
        }
    }

    fn map(file: &OwnedFd) -> Result<Self, Errno> {
        // SAFETY: a new mapping of a file of the pool's size.
        Self::at(unsafe {
            mm::mmap(
                ptr::null_mut(),
                POOL_BYTES,
                READ_WRITE,
                MapFlags::SHARED,
                file,
                0,
            )
        }?)
    }

    fn at(address: *mut std::ffi::c_void) -> Result<Self, Errno> {
        NonNull::new(address.cast()).map(Self).ok_or(Errno::NOMEM)
    }

    pub fn pool(&self) -> &Pool {
        // SAFETY: the mapping is page-aligned and large enough, and any bytes are a valid pool.
        unsafe { self.0.as_ref() }
    }

    /// Ties a new pool to its lane file, and keeps it for the rest of the process.
    pub fn start(self, lane_path: &CStr, lane_inode: u64, lane_length: u64) -> &'static Pool {
        // SAFETY: the mapping is a valid pool, and is never undone, so the reference may be static.
        let pool = unsafe { std::mem::ManuallyDrop::new(self).0.as_ref() };
        // SAFETY: nothing else refers to the pool yet.
        unsafe { pool.home.path.set(lane_path.to_bytes()) };
        pool.home.inode.store(lane_inode, Relaxed);
        pool.lane_length.store(lane_length, Relaxed);
        pool.home.magic.store(MAGIC, Release);
        pool
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: references to the pool borrow from this value.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), POOL_BYTES) };
    }
}

impl Pool {
    /// Returns the path that the lane file had when the pool was made, and its inode.
    pub fn home(&self) -> (&Path, u64) {
        (
            Path::new(OsStr::from_bytes(self.home.path.get().to_bytes())),
            self.home.inode.load(Acquire),
        )
    }

    /// Unmaps the parent's pool in a forked child, which lets go of its lock and its address space.
    ///
    /// # Safety
    /// No reference to the pool, and no writer of one of its chunks, may be used afterwards.
    pub unsafe fn unmap(&'static self) {
        drop(Mapping(NonNull::from(self)));
    }

    /// Replaces the parent's pool with private, empty pages, in a forked child that may still have
    /// pointers into it. That lets go of the parent's lock, and makes those pointers harmless.
    pub fn disown(&'static self) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is this pool's own, every byte of which is interior-mutable; zeros are
        // valid.
        let _ = unsafe {
            mm::mmap_anonymous(
                ptr::from_ref(self).cast_mut().cast(),
                POOL_BYTES,
                READ_WRITE,
                flags,
            )
        };
    }
}
