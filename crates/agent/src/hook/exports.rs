//! Puts the agent's wrappers in the place of a library's functions.
//!
//! Changing the library's symbol table serves whoever looks a function up from now on, by the
//! loader or by `dlsym`. Objects that are bound to it already need their imports changed as well.

use std::ffi::{CStr, CString};

use rustc_hash::FxHashMap;

use crate::hook::objects::{self, Object, Redirection};

/// Redirects several functions of one library. Objects that are already bound follow only at
/// [`Self::finish`].
pub struct Interposer<'a> {
    library: &'a Object<'a>,
    imports: FxHashMap<CString, Redirection>,
    /// Whether each export so far could be changed.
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

    /// Redirects the function `name`, if the library has it.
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
        // SAFETY: the wrapper has the function's signature.
        self.is_whole &= unsafe { self.library.redirect_export(name, wrapper) };
    }

    /// Redirects the imports of all loaded objects. It returns whether every export could be
    /// redirected.
    pub fn finish(self) -> bool {
        objects::find(|object| {
            // SAFETY: each wrapper has its function's signature, as `redirect` demands.
            unsafe { object.redirect_imports(|name| self.imports.get(name).copied()) };
            false
        });
        self.is_whole
    }
}
