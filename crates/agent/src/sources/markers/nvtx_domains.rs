//! NVTX domains, and the names that are registered in them.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A list that only grows. Looking through it takes no lock.
struct Registry<T>(OnceLock<Box<(T, Registry<T>)>>);

impl<T> Registry<T> {
    const fn new() -> Self {
        Self(OnceLock::new())
    }

    fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::successors(self.0.get(), |node| node.1.0.get()).map(|node| &node.0)
    }

    fn find_or_add(&self, matches: impl Fn(&T) -> bool, make: impl Fn() -> T) -> &T {
        let mut rest = self;
        loop {
            let node = rest.0.get_or_init(|| Box::new((make(), Self::new())));
            if matches(&node.0) {
                return &node.0;
            }
            rest = &node.1;
        }
    }
}

/// An NVTX domain. Domains of one name are one domain, even across libraries, so none is ever
/// destroyed.
pub struct Domain {
    pub name: Vec<u8>,
    categories: Registry<(u32, Vec<u8>)>,
    counters: Registry<(u64, Vec<u8>)>,
}

/// The program's handle, where null is the default domain.
pub type DomainHandle = Option<&'static Domain>;

impl Domain {
    const fn new(name: Vec<u8>) -> Self {
        Self {
            name,
            categories: Registry::new(),
            counters: Registry::new(),
        }
    }

    pub fn of(handle: DomainHandle) -> &'static Self {
        static DEFAULT: Domain = Domain::new(Vec::new());
        handle.unwrap_or(&DEFAULT)
    }

    pub fn named(name: &[u8]) -> &'static Self {
        static DOMAINS: Registry<Domain> = Registry::new();
        DOMAINS.find_or_add(|domain| domain.name == name, || Self::new(name.to_vec()))
    }

    pub fn name_category(&self, id: u32, name: &[u8]) {
        self.categories.find_or_add(
            |known| known.0 == id && known.1 == name,
            || (id, name.to_vec()),
        );
    }

    /// Returns a category's latest name, or else its number. Category 0 means none.
    pub fn category(&self, id: u32) -> Cow<'_, [u8]> {
        match self.categories.iter().filter(|known| known.0 == id).last() {
            Some((_, name)) => name.into(),
            None if id == 0 => Cow::default(),
            None => id.to_string().into_bytes().into(),
        }
    }

    /// Names a counter, and returns its id. With an `id` of 0 the tool chooses one, from the range
    /// that NVTX leaves to it.
    pub fn register_counter(&self, id: u64, name: &[u8]) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
        let id = if id == 0 {
            NEXT.fetch_add(1, Relaxed)
        } else {
            id
        };
        self.counters
            .find_or_add(|known| known.0 == id, || (id, name.to_vec()))
            .0
    }

    pub fn counter_name(&self, id: u64) -> Option<&[u8]> {
        self.counters
            .iter()
            .find(|known| known.0 == id)
            .map(|known| &known.1[..])
    }
}
