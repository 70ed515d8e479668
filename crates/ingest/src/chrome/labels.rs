//! What a file's metadata says of its pids and tids.

use std::borrow::Cow;
use std::collections::BTreeMap;

use lanescope_model::shared_hash;
use rustc_hash::FxHashMap;

use crate::MAX_REAL_ID;
use crate::own_export::Origin;

/// The most ids and names that a file may have. Events that would need another are counted as lost.
const MAX_ENTRIES: usize = 1 << 22;
/// The names of processes and threads are cut to this length.
const MAX_LABEL_LEN: usize = 4096;

#[derive(Default)]
pub struct Labels {
    /// The number that stands for each pid or tid that is a word, or too large to be real.
    made_up_ids: FxHashMap<Box<str>, u32>,
    /// The text of each made-up id, in the order of the ids.
    written_ids: Vec<Box<str>>,
    process_names: BTreeMap<u32, String>,
    thread_names: FxHashMap<(u32, u32), String>,
    pub origins: FxHashMap<u32, Origin>,
}

/// Cuts a text that is too long. It then ends with its hash, so that two long ones stay apart.
fn label(text: &str) -> Cow<'_, str> {
    if text.len() <= MAX_LABEL_LEN {
        return text.into();
    }
    format!(
        "{}... {:016x}",
        &text[..text.floor_char_boundary(MAX_LABEL_LEN)],
        shared_hash(text)
    )
    .into()
}

impl Labels {
    pub fn is_full(&self) -> bool {
        self.written_ids.len() + self.process_names.len() + self.thread_names.len() >= MAX_ENTRIES
    }

    /// Returns the number for a pid or a tid, or `None` if there is no room for another. One that
    /// is a word, or larger than Linux allows, gets a number above all real ones.
    pub fn id(&mut self, text: &str) -> Option<u32> {
        let text = if text.is_empty() {
            "0".into()
        } else {
            label(text)
        };
        let real = text.parse().ok().filter(|id| *id <= MAX_REAL_ID);
        real.or_else(|| self.made_up_ids.get(&*text).copied())
            .or_else(|| {
                let id =
                    (!self.is_full()).then_some(MAX_REAL_ID + 1 + self.written_ids.len() as u32)?;
                self.written_ids.push(text.as_ref().into());
                self.made_up_ids.insert(text.into(), id);
                Some(id)
            })
    }

    pub fn name_process(&mut self, pid: u32, name: &str, origin: &str) {
        self.origins
            .extend(Origin::parse(&label(origin)).map(|origin| (pid, origin)));
        self.process_names.insert(pid, label(name).into());
    }

    pub fn name_thread(&mut self, pid: u32, tid: u32, name: &str) {
        self.thread_names.insert((pid, tid), label(name).into());
    }

    fn written_id(&self, id: u32) -> Option<&str> {
        self.written_ids
            .get(id.checked_sub(MAX_REAL_ID + 1)? as usize)
            .map(|text| &**text)
    }

    /// Returns the name that the metadata gives, or else the word that stands for the pid.
    pub fn process_name(&self, pid: u32) -> Option<&str> {
        self.process_names
            .get(&pid)
            .map(String::as_str)
            .or(self.written_id(pid))
    }

    /// Returns the name that the metadata gives, or else the word that stands for the tid.
    pub fn thread_name(&self, pid: u32, tid: u32) -> Option<&str> {
        self.thread_names
            .get(&(pid, tid))
            .map(String::as_str)
            .or(self.written_id(tid))
    }

    /// Returns the pids that the metadata names, in order, with their names.
    pub fn named_processes(&self) -> impl Iterator<Item = (u32, &str)> {
        self.process_names
            .iter()
            .map(|(pid, name)| (*pid, name.as_str()))
    }

    pub fn has_thread_name(&self, pid: u32, tid: u32) -> bool {
        self.thread_names.contains_key(&(pid, tid))
    }
}
