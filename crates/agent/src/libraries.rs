//! Finding things in the libraries that the process has loaded. The agent links to none but the C library.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub struct Library(pub *mut c_void);

// SAFETY: a loader's handle may be used from any thread, and is never closed.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// The program and everything that it linked or opened globally.
    pub const GLOBAL: Self = Self(libc::RTLD_DEFAULT);
    /// The same, from just after the agent.
    pub const NEXT: Self = Self(libc::RTLD_NEXT);

    pub fn open(path: &Path) -> Option<Self> {
        Self::open_with(path, libc::RTLD_LAZY | libc::RTLD_LOCAL)
    }

    pub fn if_loaded(path: &Path) -> Option<Self> {
        Self::open_with(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }

    fn open_with(path: &Path, flags: c_int) -> Option<Self> {
        let path = CString::new(path.as_os_str().as_bytes()).ok()?;
        // SAFETY: the path is a C string.
        checked(unsafe { libc::dlopen(path.as_ptr(), flags) }).map(Self)
    }

    /// Not for [`Self::GLOBAL`] or [`Self::NEXT`].
    pub fn has_name(self, prefix: &str) -> bool {
        // A `link_map` starts with the load address and the path.
        let mut map: *const [*const libc::c_char; 2] = std::ptr::null();
        // SAFETY: the handle is open, and the request writes one pointer.
        unsafe {
            libc::dlinfo(self.0, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0
                && has_name(Path::new(OsStr::from_bytes(CStr::from_ptr((*map)[1]).to_bytes())), prefix)
        }
    }

    pub fn address(self, name: &CStr) -> Option<*mut c_void> {
        // SAFETY: the handle is open, or one of the loader's special values.
        checked(unsafe { libc::dlsym(self.0, name.as_ptr()) })
    }

    /// # Safety
    /// `T` must be the type of a pointer to the symbol.
    pub unsafe fn symbol<T: Copy>(self, name: &CStr) -> Option<T> {
        const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
        // SAFETY: the caller's promise.
        self.address(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// A failure of ours must not turn up in the program's next `dlerror`.
fn checked(result: *mut c_void) -> Option<*mut c_void> {
    if result.is_null() {
        // SAFETY: no preconditions.
        unsafe { libc::dlerror() };
    }
    Some(result).filter(|result| !result.is_null())
}

/// Declares a struct of functions from one library, and a `load` that gives the first missing name on failure.
macro_rules! functions {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($field:ident = $($symbol:literal)|+ : $type:ty;)*
    }) => {
        $(#[$meta])*
        $visibility struct $name { $(pub $field: $type,)* }

        impl $name {
            pub fn load(library: $crate::libraries::Library) -> Result<Self, &'static std::ffi::CStr> {
                Ok(Self { $($field: {
                    let names = [$($symbol),+];
                    // SAFETY: each type is written to match the library's header.
                    names.iter().find_map(|name| unsafe { library.symbol(name) }).ok_or(names[0])?
                },)* })
            }
        }
    };
}
pub(crate) use functions;

/// Calls `visit` for each loaded object until it returns true. It runs under the loader's lock.
fn find_object(mut visit: impl FnMut(&libc::dl_phdr_info) -> bool) {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;
    unsafe extern "C" fn each(object: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid object, and the pointer given below.
        unsafe { (*visit.cast::<Visit>())(&*object).into() }
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}

pub fn loaded_paths() -> Vec<PathBuf> {
    let mut paths = Vec::new();
    find_object(|object| {
        paths.extend(Some(Object(object).path().to_owned()).filter(|path| !path.as_os_str().is_empty()));
        false
    });
    paths
}

/// Calls `visit` with an address inside each loaded object whose file name starts with `prefix`, unless no
/// object has been loaded since `loads` was last passed. It uses no heap.
pub fn find_if_changed(prefix: &str, loads: &AtomicU64, mut visit: impl FnMut(*const c_void)) {
    let mut is_first = true;
    find_object(|object| {
        if std::mem::take(&mut is_first) && loads.swap(object.dlpi_adds, Relaxed) == object.dlpi_adds {
            return true;
        }
        if has_name(Object(object).path(), prefix) {
            Object(object).segments(libc::PT_LOAD).take(1).for_each(|range| visit(range.start as *const _));
        }
        false
    });
}

pub fn has_name(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
}

/// The first loaded library whose file name starts with `prefix`.
pub fn loaded(prefix: &str) -> Option<Library> {
    loaded_paths().iter().find(|path| has_name(path, prefix)).and_then(|path| Library::if_loaded(path))
}

/// Keeps the object that contains `address` from ever being unloaded.
pub fn keep_loaded(address: *const c_void) {
    // SAFETY: on success the name is a C string of the loader's.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address, &mut found) != 0 {
            checked(libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD));
        }
    }
}

/// [`loaded`], for as long as `work` runs, so that the program can still unload it.
pub fn with_loaded<T>(prefix: &str, work: impl FnOnce(Library) -> T) -> Option<T> {
    let library = loaded(prefix)?;
    let result = work(library);
    // SAFETY: gives back the reference that was just taken.
    unsafe { libc::dlclose(library.0) };
    Some(result)
}

/// Makes the one object that contains `address` call `replacement` where it imports `name`. Unlike an
/// exported wrapper, this touches no other library. Returns whether there was such an import.
///
/// # Safety
/// `replacement` must have the signature of the function that it replaces.
pub unsafe fn redirect_import(address: *const c_void, name: &CStr, replacement: *const ()) -> bool {
    let mut redirected = false;
    find_object(|object| {
        let object = Object(object);
        let is_it = object.segments(libc::PT_LOAD).any(|range| range.contains(&(address as usize)));
        if is_it {
            let slots = object.import_slots(name);
            // SAFETY: the slots are that object's imports of `name`, and the caller vouches for the rest.
            redirected =
                !slots.is_empty() && slots.iter().all(|slot| unsafe { object.store(*slot, replacement) });
        }
        is_it
    });
    redirected
}

struct Object<'a>(&'a libc::dl_phdr_info);

impl Object<'_> {
    /// Empty for the program itself.
    fn path(&self) -> &Path {
        // SAFETY: the loader names every object.
        Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(self.0.dlpi_name) }.to_bytes()))
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = std::ops::Range<usize>> {
        // SAFETY: the loader's own copy of the program headers.
        let headers = unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = (self.0.dlpi_addr + header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        })
    }

    fn import_slots(&self, name: &CStr) -> Vec<usize> {
        const PLT_SIZE: usize = 2;
        const STRINGS: usize = 5;
        const SYMBOLS: usize = 6;
        const RELOCATIONS: usize = 7;
        const RELOCATIONS_SIZE: usize = 8;
        const PLT_RELOCATIONS: usize = 23;

        let Some(dynamic) = self.segments(libc::PT_DYNAMIC).next() else { return Vec::new() };
        // SAFETY: the dynamic segment is an array of tags and values.
        let entries =
            unsafe { std::slice::from_raw_parts(dynamic.start as *const [usize; 2], dynamic.len() / 16) };
        let value = |tag| {
            entries
                .iter()
                .take_while(|entry| entry[0] != 0)
                .find(|entry| entry[0] == tag)
                .map(|entry| entry[1])
        };
        // glibc has already added the load address to these.
        let (Some(strings), Some(symbols)) = (value(STRINGS), value(SYMBOLS)) else { return Vec::new() };
        let tables = [(PLT_RELOCATIONS, PLT_SIZE), (RELOCATIONS, RELOCATIONS_SIZE)].into_iter().filter_map(
            |(start, size)| {
                // SAFETY: a table of relocations, each an offset, a symbol with a type, and an addend.
                Some(unsafe {
                    std::slice::from_raw_parts(value(start)? as *const [usize; 3], value(size)? / 24)
                })
            },
        );
        // SAFETY: the loader has followed the same indices.
        let symbol_name = |index: usize| unsafe {
            CStr::from_ptr(
                (strings + (*(symbols as *const libc::Elf64_Sym).add(index)).st_name as usize) as *const _,
            )
        };
        let imports =
            tables.flatten().filter(|[_, info, _]| info >> 32 != 0 && symbol_name(info >> 32) == name);
        imports.map(|[offset, ..]| self.0.dlpi_addr as usize + offset).collect()
    }

    /// # Safety
    /// `slot` must be one of this object's import slots.
    unsafe fn store(&self, slot: usize, function: *const ()) -> bool {
        // SAFETY: no preconditions.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page_of = |address: usize| address & !(page_size - 1);
        let is_read_only =
            self.segments(libc::PT_GNU_RELRO).any(|range| (range.start..page_of(range.end)).contains(&slot));
        // SAFETY: only the protection of the slot's own page changes, and it is put back.
        let protect = |protection| unsafe {
            !is_read_only || libc::mprotect(page_of(slot) as *mut _, page_size, protection) == 0
        };
        protect(libc::PROT_READ | libc::PROT_WRITE) && {
            // SAFETY: the slot is aligned, and writable now.
            unsafe { (slot as *mut *const ()).write_volatile(function) };
            protect(libc::PROT_READ)
        }
    }
}
