//! The loaded executables and libraries, as a table that a signal handler may read.
//!
//! A table never changes. A load or unload makes a new one, and the old is freed once nobody reads
//! any.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, Mutex, Once};

use lanescope_format::loss::LossCode;
use lanescope_format::record::Text;
use lanescope_format::record::code::{self, CodeAddress, ModuleId};

use super::unwind_tables::{self, UnwindTables, Unwinder};
use crate::core::process::forks;
use crate::core::recorder::{self, report_once};
use crate::hook::objects::{self, Object};

/// A file that is or was loaded. It keeps its id, so an address stays right after an unload.
pub struct Module {
    id: ModuleId,
    pub path: PathBuf,
    /// The build id, or else a stamp of the file, which tells it from another file of the same
    /// path.
    pub fingerprint: Vec<u8>,
    /// Whether the module is the system's, a vendor's or the agent itself, and so not the user's.
    pub is_library: bool,
    /// The generation of the process that last saved the module.
    defined_in: AtomicU32,
}

/// A module at the place where it is loaded now.
#[derive(Clone)]
pub struct Loaded {
    pub module: &'static Module,
    /// The addresses from its first executable byte to its last.
    pub code: Range<usize>,
    pub bias: usize,
    pub tables: Option<UnwindTables>,
    /// The loader's name and build id for it, by which the next table knows it again.
    name_and_build_id: (PathBuf, Option<Vec<u8>>),
}

#[derive(Default)]
pub struct Modules {
    /// Every module that was ever loaded, indexed by its id.
    known: Vec<&'static Module>,
    /// The modules that are loaded now, in order of address.
    loaded: Vec<Loaded>,
    pub unwinder: Unwinder,
}

static CURRENT: AtomicPtr<Modules> = AtomicPtr::new(std::ptr::null_mut());
static VERSION: AtomicU64 = AtomicU64::new(0);
static READERS: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` with the current table. This is safe in a signal handler, once there has been a
/// [`refresh`].
pub fn with<T>(work: impl FnOnce(&Modules) -> T) -> T {
    static NONE: LazyLock<Modules> = LazyLock::new(Modules::default);
    struct Reader;
    impl Drop for Reader {
        fn drop(&mut self) {
            READERS.fetch_sub(1, SeqCst);
        }
    }
    READERS.fetch_add(1, SeqCst);
    let _reader = Reader;
    // SAFETY: the pointer is null or a box's, which is not freed while there is a reader.
    work(unsafe { CURRENT.load(SeqCst).as_ref() }.unwrap_or_else(|| &NONE))
}

/// Returns a number that rises with each new table, and is 0 before the first.
pub fn version() -> u64 {
    VERSION.load(Relaxed)
}

/// Readies the table for signal handlers and the agent's threads, in this process and those that it
/// forks.
pub fn share() {
    static ONCE: Once = Once::new();
    // A child has none of the threads that were reading.
    READERS.store(0, SeqCst);
    ONCE.call_once(refresh);
    forks::watch();
}

/// Follows a load, in a process that has had use for the table.
pub fn refresh_if_used() {
    if version() > 0 {
        refresh();
    }
}

/// Brings the table up to date. It takes the loader's lock.
pub fn refresh() {
    #[expect(clippy::vec_box, reason = "readers still point at them")]
    static RETIRED: Mutex<Vec<Box<Modules>>> = Mutex::new(Vec::new());
    // Within the loader's lock, which a thread may take twice, no object comes or goes.
    objects::find(|first| {
        let version = first.loads() + first.unloads();
        if version != self::version()
            && let Ok(mut retired) = RETIRED.try_lock()
        {
            let old = CURRENT.swap(Box::into_raw(Box::new(with(Modules::successor))), SeqCst);
            VERSION.store(version, SeqCst);
            // SAFETY: the pointer was a box's, and nothing else will free it.
            retired.extend((!old.is_null()).then(|| unsafe { Box::from_raw(old) }));
            if READERS.load(SeqCst) == 0 {
                retired.clear();
            }
        }
        true
    });
}

/// Calls [`refresh`] unless a fork is under way. The agent's own threads must use this, or a child
/// could inherit the loader's lock.
pub fn refresh_between_forks() {
    if let Some(_hold) = forks::try_hold() {
        crate::core::guard::run((), refresh);
    }
}

impl Modules {
    pub fn get(&self, id: ModuleId) -> Option<&'static Module> {
        self.known.get(usize::from(id.0)).copied()
    }

    pub fn at(&self, address: usize) -> Option<&Loaded> {
        let after = self
            .loaded
            .partition_point(|loaded| loaded.code.start <= address);
        self.loaded[..after]
            .last()
            .filter(|loaded| address < loaded.code.end)
    }

    pub fn locate(&self, address: usize) -> Option<CodeAddress> {
        let Loaded { module, bias, .. } = self.at(address)?;
        Some(CodeAddress {
            module: module.id,
            address: address.wrapping_sub(*bias).try_into().ok()?,
        })
    }

    /// Makes the table for the objects that are loaded now, and reuses all that has not changed.
    fn successor(&self) -> Self {
        let mut next = Self {
            known: self.known.clone(),
            ..Self::default()
        };
        objects::find(|object| {
            let loaded = object.code().and_then(|code| {
                let is_same = |old: &&Loaded| {
                    let (name, build_id) = &old.name_and_build_id;
                    old.code == code
                        && name == object.path()
                        && build_id.as_deref() == object.build_id()
                };
                self.at(code.start)
                    .filter(is_same)
                    .cloned()
                    .or_else(|| next.take_in(object, code))
            });
            next.loaded.extend(loaded);
            false
        });
        next.loaded.sort_by_key(|loaded| loaded.code.start);
        for Loaded {
            code, bias, tables, ..
        } in &next.loaded
        {
            tables
                .iter()
                .for_each(|tables| next.unwinder.add_module(tables.for_unwinder(code, *bias)));
        }
        next
    }

    fn take_in(&mut self, object: &Object, code: Range<usize>) -> Option<Loaded> {
        let path = full_path(object, code.start);
        let fingerprint = object
            .build_id()
            .map_or_else(|| code::stamp(&path), Vec::from);
        let known = self
            .known
            .iter()
            .find(|known| known.fingerprint == fingerprint && known.path == path);
        let module = match (known, u16::try_from(self.known.len())) {
            (Some(known), _) => *known,
            (None, Ok(id)) => {
                let is_library =
                    lanescope_knowledge::ownership::is_library(&path.to_string_lossy())
                        || code.contains(&(refresh as *const ()).addr());
                let module = Module {
                    id: ModuleId(id),
                    path,
                    fingerprint,
                    is_library,
                    defined_in: AtomicU32::new(0),
                };
                *self.known.push_mut(Box::leak(Box::new(module)))
            }
            (None, Err(_)) => {
                report_once!(
                    LossCode::NamesMissing,
                    "code in libraries after the first 65,536 has no names",
                    "record a shorter stretch"
                );
                return None;
            }
        };
        Some(Loaded {
            module,
            code,
            bias: object.bias(),
            tables: unwind_tables::of(object, &module.path),
            name_and_build_id: (object.path().into(), object.build_id().map(Vec::from)),
        })
    }
}

impl Module {
    /// Saves the module, once in each process. This must come before the first site that lies in
    /// it.
    pub fn define(&self) {
        let generation = recorder::generation();
        if self.defined_in.load(SeqCst) != generation {
            let path = Text(self.path.as_os_str().as_bytes());
            let fingerprint = Text(&self.fingerprint);
            recorder::define_module(self.id, code::Module { path, fingerprint });
            self.defined_in.store(generation, SeqCst);
        }
    }
}

/// Returns an object's absolute path. The loader has no name for the program, and keeps a library's
/// as it was given.
fn full_path(object: &Object, address: usize) -> PathBuf {
    // SAFETY: the function has no preconditions.
    let vdso = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) };
    match object.path() {
        _ if object.contains(vdso as *const _) => code::VDSO.into(),
        path if path.is_absolute() && !path.starts_with("/proc") => path.into(),
        path => mapped_file(address)
            .or_else(|| std::path::absolute(path).ok())
            .unwrap_or_default(),
    }
}

fn mapped_file(address: usize) -> Option<PathBuf> {
    let maps = std::fs::read("/proc/thread-self/maps").ok()?;
    maps.split(|byte| *byte == b'\n').find_map(|line| {
        let mut bounds = line.split(|byte| matches!(byte, b'-' | b' '));
        let mut next = || usize::from_str_radix(str::from_utf8(bounds.next()?).ok()?, 16).ok();
        let path = &line[memchr::memchr(b'/', line)?..];
        (next()?..next()?)
            .contains(&address)
            .then(|| Path::new(OsStr::from_bytes(path)).into())
    })
}
