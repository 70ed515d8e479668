//! The loader's functions, found at run time, and the idioms of calling them.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use super::{Error, Result};
use crate::*;

macro_rules! define_functions {
    ($($getter:ident {
        $($since:literal $name:ident($($parameter:ident: $type:ty $([$($target:tt)*])?),*) -> $result:ty;)*
    })*) => {
        /// Every function of Level Zero under its C name, or `None` where the loader lacks it.
        #[allow(missing_docs)]
        pub struct Functions {
            $($(pub $name: Option<unsafe extern "C" fn($($type),*) -> $result>,)*)*
        }

        impl Functions {
            /// # Safety
            ///
            /// `address_of` must give null or the function of that name.
            #[allow(clippy::missing_transmute_annotations)]
            unsafe fn find(address_of: &dyn Fn(&str) -> *const c_void) -> Self {
                // SAFETY: each address is null or that of the function whose type it is given.
                unsafe { Self { $($($name: std::mem::transmute(address_of(stringify!($name))),)*)* } }
            }
        }
    };
}

each_table!(define_functions);

/// A loader. Clones share it, and it is never unloaded, since drivers leave threads behind.
#[derive(Clone)]
pub struct Api(Arc<Functions>);

impl Api {
    /// Opens the system's loader.
    pub fn open() -> Result<Self> {
        // SAFETY: that is the loader's name.
        unsafe { Self::open_at(Path::new("libze_loader.so.1")) }
    }

    /// Opens the loader at `path`.
    ///
    /// # Safety
    /// The file, if there is one, must be a Level Zero loader.
    pub unsafe fn open_at(path: &Path) -> Result<Self> {
        let path = c_string(path.as_os_str().as_bytes(), usize::MAX)?;
        // SAFETY: all names are C strings, `dlerror` has one after a failure, and a loader that is
        // never closed gives each function under its name.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            if library.is_null() {
                return Err(Error::NoLoader(
                    CStr::from_ptr(libc::dlerror()).to_string_lossy().into(),
                ));
            }
            Ok(Self::from_lookup(&|name| {
                libc::dlsym(library, format!("{name}\0").as_ptr().cast())
            }))
        }
    }

    /// Takes the functions from elsewhere: a layer passes those below it, so that its calls are not
    /// traced.
    ///
    /// # Safety
    /// `address_of` must give null or the function of that name, which must outlive all that is
    /// made from this.
    pub unsafe fn from_lookup(address_of: &dyn Fn(&str) -> *const c_void) -> Self {
        // SAFETY: `address_of` gives null or the named function, which outlives this.
        Self(Arc::new(unsafe { Functions::find(address_of) }))
    }

    /// Returns the raw functions, for the core and sysman calls that have no safe form here.
    pub fn functions(&self) -> &Functions {
        &self.0
    }
}

/// Calls a function. Its handles must be held by live objects, and its pointers lead to as much as
/// it is told.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match $api.functions().$name {
            // SAFETY: each use of this macro passes handles that live objects hold, and pointers to
            // as much memory as it tells the function of.
            Some(function) => match unsafe { function($($argument),*) } {
                $crate::ZE_RESULT_SUCCESS => Ok(()),
                status => Err($crate::zet::Error::Failed { function: stringify!($name), status }),
            },
            None => Err($crate::zet::Error::Missing(stringify!($name))),
        }
    };
}
pub(super) use call;

/// Returns what a call writes over `blank`.
pub(super) fn output<T>(mut blank: T, get: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    get(&mut blank).map(|()| blank)
}

/// Gets a list in Level Zero's way: one call for the count, and one for the items.
pub(super) fn list<T: Clone>(
    blank: T,
    get: impl Fn(*mut u32, *mut T) -> Result<()>,
) -> Result<Vec<T>> {
    known_list(blank, output(0, |count| get(count, null_mut()))?, get)
}

/// Gets a list whose count is known.
pub(super) fn known_list<T: Clone>(
    blank: T,
    mut count: u32,
    get: impl Fn(*mut u32, *mut T) -> Result<()>,
) -> Result<Vec<T>> {
    let mut items = vec![blank; count as usize];
    if count > 0 {
        get(&mut count, items.as_mut_ptr())?;
    }
    items.truncate(count as usize);
    Ok(items)
}

/// Gets bytes in Level Zero's way: one call for the size, and one for the content.
pub(super) fn bytes(mut get: impl FnMut(*mut usize, *mut u8) -> Result<()>) -> Result<Vec<u8>> {
    let mut size = output(0, |size| get(size, null_mut()))?;
    let mut bytes = vec![0; size];
    if size > 0 {
        get(&mut size, bytes.as_mut_ptr())?;
    }
    bytes.truncate(size);
    Ok(bytes)
}

/// Cuts `items` into runs of these lengths.
pub(super) fn split<T>(items: impl IntoIterator<Item = T>, lengths: &[u32]) -> Vec<Vec<T>> {
    let mut items = items.into_iter();
    lengths
        .iter()
        .map(|length| items.by_ref().take(*length as usize).collect())
        .collect()
}

pub(super) fn text(characters: &[c_char]) -> String {
    let bytes: Vec<_> = characters
        .iter()
        .map(|character| *character as u8)
        .take_while(|byte| *byte != 0)
        .collect();
    String::from_utf8_lossy(&bytes).into()
}

/// Makes a C string, which with its NUL must fit `capacity`.
pub(super) fn c_string(text: impl AsRef<[u8]>, capacity: usize) -> Result<CString> {
    let text = CString::new(text.as_ref())
        .ok()
        .filter(|text| text.count_bytes() < capacity);
    text.ok_or(Error::Invalid(
        "a name or description is too long, or holds a NUL",
    ))
}

/// Converts a timeout. In the API, the largest one means for ever.
pub(super) fn saturated(timeout: u128) -> u64 {
    timeout.try_into().unwrap_or(u64::MAX)
}
