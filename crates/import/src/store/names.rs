//! Each distinct name and place, once. A program may put a counter into its names, so those that do not fit in
//! memory go to a temporary database.

use std::borrow::Cow;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use lanescope_trace::{MAX_NAME_BYTES, Site};
use rusqlite::{Connection, OptionalExtension};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::launches::Call;

/// The memory allowed for names. Further ones are kept on disk.
const MAX_RESIDENT_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(u32);

impl Name {
    pub const UNKNOWN: Self = Self(0);
}

/// What the store asks about the name of nearly every event, and so keeps in memory for all names.
#[derive(Clone, Copy)]
pub struct Traits {
    pub is_library: bool,
    /// What an API call of this name does.
    pub call: Call,
}

pub struct Names {
    /// The first names, by number.
    resident: Vec<Arc<Site>>,
    numbers: FxHashMap<Arc<Site>, Name>,
    free_bytes: usize,
    spilled: Option<Mutex<Connection>>,
    traits: Vec<Traits>,
    /// Why a name could not be kept. Readers go on, and the store fails when it finishes.
    failure: Mutex<Option<io::Error>>,
    pub cut: u64,
}

impl Default for Names {
    fn default() -> Self {
        Self {
            resident: vec![Arc::new(Site::named("(unknown)"))],
            numbers: FxHashMap::default(),
            free_bytes: MAX_RESIDENT_BYTES,
            spilled: None,
            traits: vec![Traits { is_library: false, call: Call::Other }],
            failure: Mutex::default(),
            cut: 0,
        }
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
        if self.free_bytes == 0 {
            let added = self.spill(&site);
            return self.unless_failed(added).unwrap_or(Name::UNKNOWN);
        }
        let texts = [Some(&site.name), site.file.as_ref(), site.domain.as_ref(), site.category.as_ref()];
        let bytes = 2 * size_of::<Site>() + texts.into_iter().flatten().map(|text| text.len()).sum::<usize>();
        self.free_bytes = self.free_bytes.saturating_sub(bytes);
        let name = next_name(&mut self.traits, &site);
        let site = Arc::new(site);
        self.resident.push(site.clone());
        self.numbers.insert(site, name);
        name
    }

    fn spill(&mut self, site: &Site) -> io::Result<Name> {
        let database = self.spilled.take().map_or_else(|| new_database().map(Mutex::new), Ok);
        let database = self.spilled.insert(database.map_err(io::Error::other)?);
        let database = database.get_mut().unwrap_or_else(PoisonError::into_inner);
        let json = serde_json::to_vec(site)?;
        let mut find_or_add = || {
            let mut find = database.prepare_cached("SELECT number FROM names WHERE site = ?")?;
            if let Some(number) = find.query_row([&json], |row| row.get(0)).optional()? {
                return Ok(Name(number));
            }
            let name = next_name(&mut self.traits, site);
            database.prepare_cached("INSERT INTO names VALUES (?, ?)")?.execute((name.0, &json)).map(|_| name)
        };
        find_or_add().map_err(io::Error::other)
    }

    pub fn traits(&self, name: Name) -> Traits {
        self.traits[name.0 as usize]
    }

    pub fn try_site(&self, name: Name) -> io::Result<Cow<'_, Site>> {
        if let Some(site) = self.resident.get(name.0 as usize) {
            return Ok(Cow::Borrowed(site));
        }
        let database = self.spilled.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let database = database.lock().unwrap_or_else(PoisonError::into_inner);
        let find = database.prepare_cached("SELECT site FROM names WHERE number = ?");
        let json = find.and_then(|mut find| find.query_row([name.0], |row| row.get::<_, Vec<u8>>(0)));
        Ok(Cow::Owned(serde_json::from_slice(&json.map_err(io::Error::other)?)?))
    }

    /// A failure to read the name is kept for [`Self::check`].
    pub fn text(&self, name: Name) -> Cow<'_, str> {
        match self.unless_failed(self.try_site(name)) {
            Some(Cow::Borrowed(site)) => Cow::Borrowed(&site.name),
            Some(Cow::Owned(site)) => Cow::Owned(site.name.into()),
            None => Cow::Borrowed(""),
        }
    }

    fn unless_failed<T>(&self, outcome: io::Result<T>) -> Option<T> {
        outcome
            .map_err(|error| *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error))
            .ok()
    }

    /// Fails if any name could not be written or read back.
    pub fn check(&self) -> io::Result<()> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

fn next_name(traits: &mut Vec<Traits>, site: &Site) -> Name {
    traits.push(Traits { is_library: site.is_library, call: Call::of(site) });
    Name(traits.len() as u32 - 1)
}

/// With an empty path, SQLite makes a file in `TMPDIR` that has no name and so cannot be left behind.
fn new_database() -> rusqlite::Result<Connection> {
    let database = Connection::open("")?;
    database.execute_batch(
        "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16384;
         CREATE TABLE names (number INTEGER PRIMARY KEY, site BLOB UNIQUE); BEGIN",
    )?;
    Ok(database)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_beyond_the_memory_allowed_are_still_kept_once() {
        let mut names = Names { free_bytes: 1000, ..Names::default() };
        let site = |index: u32| Site { line: Some(index), ..Site::named(&format!("request {index}")) };
        let numbers: Vec<_> = (0..100).map(|index| names.add(site(index))).collect();
        assert!(names.resident.len() < 10);
        for (index, name) in (0..).zip(numbers) {
            assert!(names.add(site(index)) == name);
            assert_eq!(*names.try_site(name).unwrap(), site(index));
        }
        names.check().unwrap();
    }
}
