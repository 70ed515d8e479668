//! Tells which locations make up a process, and what each of them is.

use std::collections::BTreeMap;

use lanescope_otf2::codes::{location, location_group};
use lanescope_otf2::meaning::Fact;
use lanescope_otf2::{Definition, UNDEFINED};

use super::catalog::{Catalog, DefinitionKind};
use super::files::Transfers;
use super::location::Identity;
use super::mpi::Requests;
use super::ranks::Ranks;
use crate::MAX_REAL_ID;
use crate::collector::Collector;
use crate::job::Job;

/// A location's definition.
#[derive(Clone, Copy)]
pub struct Member {
    pub id: u64,
    pub name: u32,
    kind: u8,
    pub events: u64,
    group: u32,
}

/// Returns the locations of each process, by its location group. A device's locations belong to the
/// process that created the device's group.
pub fn members(catalog: &Catalog) -> BTreeMap<u32, Vec<Member>> {
    let first_process = catalog
        .all(DefinitionKind::LocationGroup)
        .find_map(|group| match group {
            Definition::LocationGroup {
                id,
                kind: location_group::PROCESS,
                ..
            } => Some(*id),
            _ => None,
        });
    let mut processes = BTreeMap::<_, Vec<_>>::new();
    for definition in catalog.all(DefinitionKind::Location) {
        let Definition::Location {
            id,
            name,
            kind,
            events,
            group,
        } = *definition
        else {
            continue;
        };
        let owner = match catalog.get(DefinitionKind::LocationGroup, group) {
            Some(Definition::LocationGroup {
                kind: location_group::ACCELERATOR,
                creator,
                ..
            }) => creator
                .filter(|creator| *creator != UNDEFINED)
                .or(first_process),
            _ => None,
        };
        processes
            .entry(owner.unwrap_or(group))
            .or_default()
            .push(Member {
                id,
                name,
                kind,
                events,
                group,
            });
    }
    processes
}

#[derive(Default)]
pub struct Process {
    pub job: Job,
    /// The location group of its parent.
    pub creator: Option<u32>,
    pub requests: Requests,
    pub transfers: Transfers,
    members: u32,
    has_master: bool,
}

impl Process {
    pub fn new(group: u32, catalog: &Catalog, ranks: &Ranks) -> Self {
        let mut process = Self::default();
        let facts = catalog.properties(DefinitionKind::LocationGroup, group.into());
        let job = &mut process.job;
        job.membership = ranks.membership(group);
        job.process.rank = facts
            .number(Fact::Rank)
            .or(job.membership.as_ref().map(|own| own.rank));
        job.process.command = facts
            .text(Fact::Command, catalog)
            .unwrap_or_default()
            .into_owned()
            .into();
        if let Some(Definition::LocationGroup { node, creator, .. }) =
            catalog.get(DefinitionKind::LocationGroup, group)
        {
            process.creator = *creator;
            if let Some(Definition::SystemNode { name, .. }) =
                catalog.get(DefinitionKind::Node, *node)
            {
                job.process.host = catalog.name(*name).into();
            }
        }
        process
    }

    /// Works out which thread or stream a location is, from our own properties or else from its
    /// name.
    pub fn identify(
        &mut self,
        member: Member,
        catalog: &Catalog,
        collector: &mut Collector,
    ) -> Identity {
        let name = catalog.name(member.name);
        let facts = catalog.properties(DefinitionKind::Location, member.id);
        let is_thread = !matches!(member.kind, location::STREAM | location::METRIC);
        // rocprofv3 names a thread `Thread 12`, and Score-P names a stream `CUDA[0:7]`.
        let tid = facts
            .number(Fact::Tid)
            .or_else(|| name.strip_prefix("Thread ")?.parse().ok());
        let in_name = name
            .split_once('[')
            .and_then(|(_, rest)| rest.strip_suffix(']')?.split_once(':'));
        let group_facts = catalog.properties(DefinitionKind::LocationGroup, member.group.into());
        let group_name = match catalog.get(DefinitionKind::LocationGroup, member.group) {
            Some(Definition::LocationGroup {
                name,
                kind: location_group::ACCELERATOR,
                ..
            }) => Some(catalog.name(*name)),
            _ => None,
        };
        let device = group_facts.text(Fact::Device, catalog);
        let device = device
            .as_deref()
            .or(in_name.map(|(device, _)| device))
            .or(group_name.as_deref());
        let device = device
            .or((member.kind == location::STREAM).then_some("unknown"))
            .filter(|_| !is_thread);
        if let Some((device, product)) = device.zip(group_facts.text(Fact::Name, catalog)) {
            self.job.product_names.insert(device.into(), product.into());
        }
        let stream = facts
            .number(Fact::Stream)
            .or_else(|| in_name?.1.parse().ok())
            .unwrap_or(member.id);
        self.members += 1;
        Identity {
            tid: tid.unwrap_or(MAX_REAL_ID.saturating_add(self.members)),
            is_tid_made_up: tid.is_none(),
            is_master: is_thread && !std::mem::replace(&mut self.has_master, true),
            is_thread,
            device: device.map(|device| self.job.device(device, collector)),
            stream: (member.kind == location::STREAM).then_some(stream),
        }
    }
}
