//! Each distinct name and place, once.

use std::ops::Index;
use std::sync::Arc;

use lanescope_trace::{MAX_NAME_BYTES, Site};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

const MAX_TOTAL_BYTES: usize = 96 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(u32);

pub struct Names {
    sites: Vec<Arc<Site>>,
    numbers: FxHashMap<Arc<Site>, Name>,
    total_bytes: usize,
    pub cut: u64,
    pub dropped: u64,
}

impl Default for Names {
    fn default() -> Self {
        let sites = vec![Arc::new(Site::named("(unknown)"))];
        Self { sites, numbers: FxHashMap::default(), total_bytes: 0, cut: 0, dropped: 0 }
    }
}

impl Names {
    pub fn add(&mut self, mut site: Site) -> Name {
        if site.name.len() > MAX_NAME_BYTES {
            site.name = site.name[..site.name.floor_char_boundary(MAX_NAME_BYTES)].into();
            self.cut += 1;
        }
        if let Some(name) = self.numbers.get(&site) {
            return *name;
        }
        if self.total_bytes > MAX_TOTAL_BYTES {
            self.dropped += 1;
            return Name(0);
        }
        let texts = [Some(&site.name), site.file.as_ref(), site.domain.as_ref()];
        self.total_bytes +=
            2 * size_of::<Site>() + texts.into_iter().flatten().map(|text| text.len()).sum::<usize>();
        let (name, site) = (Name(self.sites.len() as u32), Arc::new(site));
        self.sites.push(site.clone());
        self.numbers.insert(site, name);
        name
    }
}

impl Index<Name> for Names {
    type Output = Site;

    fn index(&self, name: Name) -> &Site {
        &self.sites[name.0 as usize]
    }
}
