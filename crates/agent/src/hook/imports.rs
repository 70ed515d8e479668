//! Redirects a set of imports in every object but the agent, now and as more are loaded.

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::core::guard::lock;
use crate::hook::objects::{self, Redirection};

/// By name. Each replacement must pass on all the arguments that its function takes.
pub type Redirections = FxHashMap<&'static [u8], Redirection>;

pub struct Redirector {
    redirections: OnceLock<Redirections>,
    loads: AtomicU64,
    /// With how many objects had been unloaded then: a new one may lie where an old one did.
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

    /// Only the first call counts.
    pub fn start(&self, redirections: impl FnOnce() -> Redirections) {
        self.redirections.get_or_init(redirections);
        self.enter_new_objects();
    }

    pub fn enter_new_objects(&self) {
        let Some(redirections) = self.redirections.get() else {
            return;
        };
        objects::each_if_changed(&self.loads, |object| {
            let key = (object.some_address().addr(), object.unloads());
            if lock(&self.entered).get_or_insert_default().insert(key)
                && !object.contains(Self::new as *const _)
            {
                // SAFETY: as `Redirections` demands.
                unsafe {
                    object.redirect_imports(|name| redirections.get(name.to_bytes()).copied())
                };
            }
        });
    }
}
