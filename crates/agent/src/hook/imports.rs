//! Redirects a set of imports in every object but the agent, now and as more are loaded.

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::core::guard::lock;
use crate::hook::objects::{self, Redirection};

/// Maps a function's name to its redirection. Each replacement must pass on all the arguments that
/// its function takes.
pub type Redirections = FxHashMap<&'static [u8], Redirection>;

/// A source keeps one in a static, and calls [`Self::enter_new_objects`] after each load.
pub struct Redirector {
    redirections: OnceLock<Redirections>,
    loads: AtomicU64,
    /// The objects that are done, each as its address and the number of unloads so far. After an
    /// unload, a new object may lie where an old one did.
    entered: Mutex<Option<FxHashSet<(usize, u64)>>>,
}

impl Redirector {
    pub const fn new() -> Self {
        Self {
            redirections: OnceLock::new(),
            loads: AtomicU64::new(0),
            entered: Mutex::new(None),
        }
    }

    /// Redirects the imports of the objects that are loaded now. Only the first call's
    /// `redirections` count.
    pub fn start(&self, redirections: impl FnOnce() -> Redirections) {
        self.redirections.get_or_init(redirections);
        self.enter_new_objects();
    }

    /// Redirects the imports of the objects that have been loaded since. It does nothing before
    /// [`Self::start`].
    pub fn enter_new_objects(&self) {
        let Some(redirections) = self.redirections.get() else {
            return;
        };
        objects::each_if_changed(&self.loads, |object| {
            let key = (object.some_address().addr(), object.unloads());
            if lock(&self.entered).get_or_insert_default().insert(key)
                && !object.contains(Self::new as *const _)
            {
                // SAFETY: each replacement passes on all the arguments of its function.
                unsafe {
                    object.redirect_imports(|name| redirections.get(name.to_bytes()).copied())
                };
            }
        });
    }
}
