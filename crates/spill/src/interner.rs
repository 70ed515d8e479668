//! Numbers distinct names, however many there are. The first ones stay in memory, and the rest go
//! to a temporary database, so the bound on memory costs time and never a name.

use std::borrow::{Borrow, Cow};
use std::error::Error;
use std::hash::Hash;
use std::io;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rusqlite::{Connection, OptionalExtension, params};
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The memory allowed for the entries that are held, unless the caller chooses.
const USUAL_HELD_BYTES: usize = 24 << 20;
/// What an entry costs in memory, beside its text.
const BYTES_PER_ENTRY: usize = 256;

/// Gives each key the next number from 0, and keeps a value for it.
///
/// Lookups sit in the innermost loops and cannot fail there. A failure of the database is kept
/// instead, so [`Self::check`] must be called before an output is taken for good.
pub struct Interner<K, V> {
    numbers: FxHashMap<K, u32>,
    held: Vec<V>,
    free_bytes: usize,
    len: u32,
    spilled: Option<Mutex<Connection>>,
    failure: OnceLock<String>,
}

impl<K, V> Default for Interner<K, V> {
    fn default() -> Self {
        Self::holding(USUAL_HELD_BYTES)
    }
}

fn locked(database: &Mutex<Connection>) -> MutexGuard<'_, Connection> {
    database.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<K, V> Interner<K, V> {
    /// Keeps about so many bytes in memory.
    pub fn holding(bytes: usize) -> Self {
        Self {
            numbers: FxHashMap::default(),
            held: Vec::new(),
            free_bytes: bytes,
            len: 0,
            spilled: None,
            failure: OnceLock::new(),
        }
    }
}

impl<K: Eq + Hash + Serialize, V: Clone + Default + Serialize + DeserializeOwned> Interner<K, V> {
    /// `value` is asked only for a new key. `text_bytes` is the length of the text that the two
    /// hold.
    pub fn number(&mut self, key: K, text_bytes: usize, value: impl FnOnce(&K) -> V) -> u32 {
        self.find(&key)
            .unwrap_or_else(|| self.add(key, text_bytes, value))
    }

    /// For a key that [`Self::find`] did not find.
    pub fn add(&mut self, key: K, text_bytes: usize, value: impl FnOnce(&K) -> V) -> u32 {
        let number = self.len;
        self.len += 1;
        let value = value(&key);
        if self.free_bytes > 0 {
            self.free_bytes = self.free_bytes.saturating_sub(text_bytes + BYTES_PER_ENTRY);
            self.held.push(value);
            self.numbers.insert(key, number);
        } else {
            let spilled = self.spill(number, &key, &value);
            self.unless_failed(spilled);
        }
        number
    }

    fn spill(&mut self, number: u32, key: &K, value: &V) -> Result<()> {
        let database = match &self.spilled {
            Some(database) => database,
            None => {
                // With no name, SQLite keeps the database in a temporary file that it removes by
                // itself.
                let database = Connection::open("")?;
                database.execute_batch(
                    "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16384;
                     CREATE TABLE entries (number INTEGER PRIMARY KEY, key BLOB UNIQUE, value TEXT); BEGIN",
                )?;
                self.spilled.insert(Mutex::new(database))
            }
        };
        let row = params![
            number,
            postcard::to_stdvec(key)?,
            serde_json::to_string(value)?
        ];
        Ok(locked(database)
            .prepare_cached("INSERT INTO entries VALUES (?, ?, ?)")?
            .execute(row)
            .map(drop)?)
    }

    pub fn find<Q: Eq + Hash + Serialize + ?Sized>(&self, key: &Q) -> Option<u32>
    where
        K: Borrow<Q>,
    {
        let look_up = |database: &Connection| -> Result<Option<u32>> {
            let mut statement =
                database.prepare_cached("SELECT number FROM entries WHERE key = ?")?;
            Ok(statement
                .query_row([postcard::to_stdvec(key)?], |row| row.get(0))
                .optional()?)
        };
        self.numbers
            .get(key)
            .copied()
            .or_else(|| self.unless_failed(look_up(&locked(self.spilled.as_ref()?)))?)
    }

    #[inline]
    pub fn get(&self, number: u32) -> Cow<'_, V> {
        match self.held.get(number as usize) {
            Some(value) => Cow::Borrowed(value),
            None => Cow::Owned(
                self.unless_failed(self.get_spilled(number))
                    .unwrap_or_default(),
            ),
        }
    }

    #[cold]
    fn get_spilled(&self, number: u32) -> Result<V> {
        let database = locked(self.spilled.as_ref().ok_or("no name has that number")?);
        let mut statement =
            database.prepare_cached("SELECT value FROM entries WHERE number = ?")?;
        Ok(serde_json::from_str(
            &statement.query_row([number], |row| row.get::<_, String>(0))?,
        )?)
    }

    /// Gives the values in the order of their numbers.
    pub fn iter(&self) -> impl Iterator<Item = Cow<'_, V>> {
        (0..self.len).map(|number| self.get(number))
    }

    pub fn count(&self) -> usize {
        self.len as usize
    }

    fn unless_failed<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome
            .inspect_err(|cause| _ = self.failure.set(cause.to_string()))
            .ok()
    }

    pub fn check(&self) -> io::Result<()> {
        match self.failure.get() {
            Some(cause) => Err(io::Error::other(format!(
                "names could not be kept in a temporary file: {cause}"
            ))),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_beyond_the_memory_keep_their_numbers_and_their_text() {
        let mut interner = Interner::<String, String>::holding(1000);
        let names: Vec<_> = (0..50).map(|number| format!("name {number}")).collect();
        for (number, name) in (0..).zip(&names).chain((0..).zip(&names)) {
            assert_eq!(
                interner.number(name.clone(), name.len(), String::clone),
                number
            );
        }
        assert!(interner.held.len() < 10);
        assert_eq!(
            interner.iter().map(Cow::into_owned).collect::<Vec<_>>(),
            names
        );
        assert_eq!(
            (interner.find("name 49"), interner.find("name 50")),
            (Some(49), None)
        );
        interner.check().unwrap();
    }
}
