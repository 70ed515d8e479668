//! Tells a forked child from its parent, whose site ids and chunks mean nothing after the fork.
//!
//! Each process has a number, its generation, that is higher than its parent's. The number lives in
//! a page that the kernel wipes in every child. So even a fork that runs no handlers, such as
//! `_Fork` or a raw `clone`, leaves a sign that the pool is the parent's.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use lanescope_format::record::{Site, SiteId, SiteKind};

/// Holds the complement of the generation, so that a wiped page reads as a number that no process
/// has.
#[repr(align(4096))]
pub struct Page(AtomicU32);

pub static PAGE: Page = Page(AtomicU32::new(0));

pub fn begin_next() {
    static LAST: AtomicU32 = AtomicU32::new(0);
    if LAST.load(Relaxed) == 0 && rustix::param::page_size() == size_of::<Page>() {
        // SAFETY: the page holds nothing else. Children inherit the advice.
        unsafe {
            libc::madvise(
                (&raw const PAGE).cast_mut().cast(),
                size_of::<Page>(),
                libc::MADV_WIPEONFORK,
            )
        };
    }
    PAGE.0.store(!(LAST.fetch_add(1, Relaxed) + 1), Relaxed);
}

/// Returns this process's generation, which is never 0.
#[inline(always)]
pub fn generation() -> u32 {
    !PAGE.0.load(Relaxed)
}

/// Whether this is a child that has no recorder of its own yet.
pub fn is_stale() -> bool {
    generation() == u32::MAX
}

/// A site with the generation that defined it, so that a forked child finds none. It starts as
/// zeros.
#[repr(transparent)]
pub struct StoredSite(AtomicU64);

impl StoredSite {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Returns the raw value: the generation in the upper half, and the site in the lower.
    #[inline(always)]
    pub fn stored(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Returns the site in a [raw value](Self::stored), if this process defined it.
    #[inline(always)]
    pub fn if_current(stored: u64) -> Option<SiteId> {
        (stored >> 32 == u64::from(generation())).then_some(SiteId(stored as u32))
    }

    #[inline(always)]
    pub fn get(&self) -> Option<SiteId> {
        Self::if_current(self.0.load(Relaxed))
    }

    /// Returns the site of an API's function, which is defined on first use.
    #[inline]
    pub fn of_api_function(&self, name: &str) -> Option<SiteId> {
        let define = || super::define(Site::named(SiteKind::ApiFunction, name.as_bytes()));
        self.get()
            .or_else(|| define().inspect(|site| self.set(*site)))
    }

    pub fn take(&self) -> Option<SiteId> {
        Self::if_current(self.0.swap(0, Relaxed))
    }

    pub fn set(&self, site: SiteId) {
        self.0
            .store(u64::from(generation()) << 32 | u64::from(site.0), Relaxed);
    }
}

/// A static that starts afresh in a forked child. The parent's value, with any lock in it, is left
/// untouched.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    fn if_current(pointer: *mut (u32, T)) -> Option<&'static T> {
        // SAFETY: the pointer is null or comes from a box that is never freed.
        unsafe { pointer.as_ref() }
            .filter(|(born, _)| *born == generation())
            .map(|(_, value)| value)
    }

    /// Returns the value if this process has made it. This is safe in a signal handler.
    pub fn existing(&self) -> Option<&'static T> {
        Self::if_current(self.0.load(Acquire))
    }

    /// Returns the value, which is made on this process's first call and never dropped.
    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.0.load(Acquire);
            if let Some(value) = Self::if_current(seen) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            let _ = self.0.compare_exchange(seen, fresh, AcqRel, Acquire);
        }
    }
}
