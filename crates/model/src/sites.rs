//! The names and places that rows share.
//!
//! A program may invent names without end, so a slot is reused once no row needs it. A reference is good
//! for the batch that holds it; [`SiteCache`] keeps derived values right across batches.

use std::ops::Index;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub name: Box<str>,
    /// What the name was demangled from.
    pub symbol: Option<Box<str>>,
    pub file: Option<Box<str>>,
    pub line: Option<u32>,
    /// The file is part of a language or of an installed package, not the user's own.
    pub is_library: bool,
    /// A marker's domain, or the group of ranks that a collective's kernel serves.
    pub domain: Option<Box<str>>,
    /// A marker's category, or a collective's operation.
    pub category: Option<Box<str>>,
}

impl Site {
    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SiteRef(u32);

impl SiteRef {
    /// Has no file and no line, and a name that says so.
    pub const UNKNOWN: Self = Self(0);

    pub fn at(index: usize) -> Self {
        Self(index as u32)
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub struct Sites {
    sites: Vec<Site>,
    /// Tells the tenants of a slot apart, in every table of this process.
    serials: Vec<u64>,
    free: Vec<SiteRef>,
}

impl Default for Sites {
    fn default() -> Self {
        let mut sites = Self {
            sites: Vec::new(),
            serials: Vec::new(),
            free: Vec::new(),
        };
        sites.add(Site::named("(unknown)"));
        sites
    }
}

impl Sites {
    pub fn add(&mut self, site: Site) -> SiteRef {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        let slot = self.free.pop().unwrap_or_else(|| {
            self.sites.push(Site::default());
            self.serials.push(0);
            SiteRef(self.sites.len() as u32 - 1)
        });
        (self.sites[slot.index()], self.serials[slot.index()]) =
            (site, NEXT_SERIAL.fetch_add(1, Relaxed));
        slot
    }

    pub fn release(&mut self, slot: SiteRef) {
        self.sites[slot.index()] = Site::default();
        self.free.push(slot);
    }
}

impl Index<SiteRef> for Sites {
    type Output = Site;

    fn index(&self, slot: SiteRef) -> &Site {
        &self.sites[slot.index()]
    }
}

/// A value per site, worked out once.
pub struct SiteCache<T>(Vec<Option<(u64, T)>>);

impl<T> Default for SiteCache<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> SiteCache<T> {
    #[inline]
    pub fn get(&mut self, sites: &Sites, slot: SiteRef, derive: impl FnOnce(&Site) -> T) -> T {
        let serial = sites.serials[slot.index()];
        match self.0.get(slot.index()) {
            Some(Some((known, value))) if *known == serial => *value,
            _ => {
                self.0.resize(self.0.len().max(slot.index() + 1), None);
                self.0[slot.index()]
                    .insert((serial, derive(&sites[slot])))
                    .1
            }
        }
    }
}
