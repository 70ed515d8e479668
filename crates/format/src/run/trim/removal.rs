//! Takes whole processes out of a run, with all that refers to them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use lanescope_sys::folder;

use super::LaneFiles;
use crate::run::lane::LaneHeader;
use crate::run::note::{self, Fact, Note};
use crate::run::roster;

pub(super) struct Removal<'a> {
    run: &'a Path,
    /// The hosts whose rosters have been withdrawn, and must be rewritten.
    hosts: BTreeSet<String>,
    /// The `HOST-PID` of each removed process that left no exit status, and so may have a note from
    /// its parent.
    killed: BTreeSet<String>,
}

impl<'a> Removal<'a> {
    pub fn new(run: &'a Path) -> Self {
        Self {
            run,
            hosts: BTreeSet::new(),
            killed: BTreeSet::new(),
        }
    }

    pub fn remove(&mut self, lane: &LaneFiles) {
        let Some((identity, status)) = LaneHeader::of(&lane.file.path) else {
            return;
        };
        if self.hosts.insert(identity.host.clone()) {
            roster::withdraw(self.run, &identity.host);
        }
        self.killed.extend(
            status
                .exit
                .is_none()
                .then(|| format!("{}-{}", identity.host, identity.pid)),
        );
        // Parts may have been replaced by a summary since the lane's files were listed.
        let summaries = lane
            .parts
            .iter()
            .map(|part| lane.names.summary_path(part.offset));
        let paths = [lane.file.path.clone()]
            .into_iter()
            .chain(lane.names.paths())
            .chain(summaries);
        paths.for_each(|path| _ = fs::remove_file(path));
    }

    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty()
    }

    pub fn finish(self) {
        if !self.killed.is_empty() {
            self.remove_exit_notes();
        }
        self.hosts
            .iter()
            .for_each(|host| roster::rewrite(self.run, host));
    }

    fn remove_exit_notes(&self) {
        let is_of_killed = |name: &String| {
            name.ends_with(note::EXTENSION)
                && name
                    .rsplit_once('-')
                    .is_some_and(|(process, _)| self.killed.contains(process))
        };
        let is_exit = |bytes: Vec<u8>| {
            Note::decode(&bytes).is_some_and(|note| matches!(note.fact, Fact::Exit(_)))
        };
        for path in folder::names(self.run)
            .filter(is_of_killed)
            .map(|name| self.run.join(name))
        {
            if fs::read(&path).is_ok_and(is_exit) {
                let _ = fs::remove_file(path);
            }
        }
    }
}
