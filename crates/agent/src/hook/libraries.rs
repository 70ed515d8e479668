//! Finds libraries and their functions through the dynamic loader, since the agent links to no
//! vendor's library. No failure here shows in the program's `dlerror`.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::hook::objects;

/// A handle from `dlopen`, or one of the loader's special handles. Dropping it closes nothing.
#[derive(Clone, Copy)]
pub struct Library(pub *mut c_void);

// SAFETY: a loader's handle may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: the loader locks for itself, so threads may share a handle.
unsafe impl Sync for Library {}

impl Library {
    /// Searches the program and everything that it linked or opened globally.
    pub const GLOBAL: Self = Self(libc::RTLD_DEFAULT);
    /// Searches as [`Self::GLOBAL`] does, but only the objects after the agent.
    pub const NEXT: Self = Self(libc::RTLD_NEXT);

    pub fn open(path: &Path) -> Option<Self> {
        Self::open_with(path, libc::RTLD_LAZY | libc::RTLD_LOCAL)
    }

    /// Fails unless every symbol that the library and its dependencies need is there.
    pub fn open_fully_bound(path: &Path) -> Option<Self> {
        Self::open_with(path, libc::RTLD_NOW | libc::RTLD_LOCAL)
    }

    pub fn open_globally(path: &Path) -> Option<Self> {
        Self::open_with(path, libc::RTLD_LAZY | libc::RTLD_GLOBAL)
    }

    /// Gives back the reference that opening took.
    ///
    /// # Safety
    /// If that was the last reference, nothing of the library may be used afterwards.
    pub unsafe fn close(self) {
        // SAFETY: the caller no longer uses the library under this reference.
        unsafe { libc::dlclose(self.0) };
    }

    /// Takes a reference to a library that is loaded already, and loads nothing.
    pub fn if_loaded(path: &Path) -> Option<Self> {
        Self::open_with(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }

    fn open_with(path: &Path, flags: c_int) -> Option<Self> {
        let path = CString::new(path.as_os_str().as_bytes()).ok()?;
        // SAFETY: the path is a C string.
        checked(unsafe { libc::dlopen(path.as_ptr(), flags) }).map(Self)
    }

    /// Whether the library's file name starts with `prefix`. The handle must not be
    /// [`Self::GLOBAL`] or [`Self::NEXT`].
    pub fn has_name(self, prefix: &str) -> bool {
        // A `link_map` starts with the load address and the path.
        let mut map: *const [*const libc::c_char; 2] = std::ptr::null();
        // SAFETY: the handle is open, and the request writes one pointer.
        unsafe {
            libc::dlinfo(self.0, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0
                && objects::has_name(
                    Path::new(OsStr::from_bytes(CStr::from_ptr((*map)[1]).to_bytes())),
                    prefix,
                )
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
        // SAFETY: `T` is the type of a pointer to this symbol, and has a pointer's size.
        self.address(name)
            .map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// Turns a null result into `None`, and clears the error so that the program's next `dlerror` does
/// not return it.
fn checked(result: *mut c_void) -> Option<*mut c_void> {
    if result.is_null() {
        // SAFETY: the function has no preconditions.
        unsafe { libc::dlerror() };
    }
    Some(result).filter(|result| !result.is_null())
}

/// Declares a struct of functions from one library. Its `load` fails with the first name that is
/// missing. A function may have several names, of which the first that is found serves.
macro_rules! functions {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($field:ident = $($symbol:literal)|+ : $type:ty;)*
    }) => {
        $(#[$meta])*
        $visibility struct $name { $(pub $field: $type,)* }

        impl $name {
            #[allow(dead_code)]
            pub fn load(library: $crate::hook::libraries::Library) -> Result<Self, &'static std::ffi::CStr> {
                Self::load_with(|name| library.address(name))
            }

            /// `lookup` must give the library's function of each name.
            pub fn load_with(
                lookup: impl Fn(&std::ffi::CStr) -> Option<*mut std::ffi::c_void>,
            ) -> Result<Self, &'static std::ffi::CStr> {
                Ok(Self { $($field: {
                    let names = [$($symbol),+];
                    let address = names.into_iter().find_map(&lookup).ok_or(names[0])?;
                    // SAFETY: each type is written to match the library's header.
                    unsafe { std::mem::transmute_copy::<*mut std::ffi::c_void, $type>(&address) }
                },)* })
            }
        }
    };
}
pub(crate) use functions;

pub fn loaded_paths() -> Vec<PathBuf> {
    let mut paths = Vec::new();
    objects::find(|object| {
        paths.extend(Some(object.path().to_owned()).filter(|path| !path.as_os_str().is_empty()));
        false
    });
    paths
}

/// Takes a reference to the first loaded library whose file name starts with `prefix`.
pub fn loaded(prefix: &str) -> Option<Library> {
    loaded_paths()
        .iter()
        .find(|path| objects::has_name(path, prefix))
        .and_then(|path| Library::if_loaded(path))
}

/// Keeps the object that contains `address` from ever being unloaded.
pub fn keep_loaded(address: *const c_void) {
    // SAFETY: on success the name is a C string of the loader's.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address, &mut found) != 0 {
            checked(libc::dlopen(
                found.dli_fname,
                libc::RTLD_LAZY | libc::RTLD_NOLOAD,
            ));
        }
    }
}

/// Runs `work` with the library that [`loaded`] finds, and then gives the reference back, so that
/// the program can still unload it.
pub fn with_loaded<T>(prefix: &str, work: impl FnOnce(Library) -> T) -> Option<T> {
    let library = loaded(prefix)?;
    let result = work(library);
    // SAFETY: gives back the reference that was just taken.
    unsafe { library.close() };
    Some(result)
}

/// Makes the one object that contains `address` call `replacement` where it imports `name`. Unlike
/// an exported wrapper, this touches no other library. Returns whether there was such an import.
///
/// # Safety
/// `replacement` must have the signature of the function that it replaces.
pub unsafe fn redirect_import(address: *const c_void, name: &CStr, replacement: *const ()) -> bool {
    let mut redirected = false;
    objects::find(|object| {
        // SAFETY: the replacement has the signature of the function.
        redirected =
            object.contains(address) && unsafe { object.redirect_import(name, replacement) };
        object.contains(address)
    });
    redirected
}
