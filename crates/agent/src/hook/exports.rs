//! Puts the agent's wrappers in the place of a library's functions, for those who look them up later and for those
//! who have already.

use std::ffi::{CStr, CString};

use rustc_hash::FxHashMap;

use crate::hook::objects::{self, Object, Redirection};

pub struct Interposer<'a> {
    library: &'a Object<'a>,
    imports: FxHashMap<CString, Redirection>,
    is_whole: bool,
}

impl<'a> Interposer<'a> {
    pub fn of(library: &'a Object) -> Self {
        Self {
            library,
            imports: FxHashMap::default(),
            is_whole: true,
        }
    }

    /// Passes over a function that the library lacks.
    ///
    /// # Safety
    /// `wrapper` must have the function's signature.
    pub unsafe fn redirect(&mut self, name: &CStr, wrapper: *const ()) {
        let Some(original) = self.library.export(name) else {
            return;
        };
        // A tool that comes before the library keeps its callers.
        if objects::first_export(name) == Some(original) {
            self.imports.insert(
                name.into(),
                Redirection {
                    original: original.addr(),
                    replacement: wrapper.addr(),
                },
            );
        }
        // SAFETY: the caller's promise.
        self.is_whole &= unsafe { self.library.redirect_export(name, wrapper) };
    }

    /// Returns whether every function could be redirected.
    pub fn finish(self) -> bool {
        objects::find(|object| {
            // SAFETY: as was promised for each.
            unsafe { object.redirect_imports(|name| self.imports.get(name).copied()) };
            false
        });
        self.is_whole
    }
}
