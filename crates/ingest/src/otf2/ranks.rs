//! Resolves MPI's ranks and communicators.
//!
//! An archive has one list of the locations that take part in MPI. A group names its members by
//! their index in that list, which is called a place here.

use std::sync::Arc;

use lanescope_model::Site;
use lanescope_otf2::Definition;
use lanescope_otf2::codes::{group, group_flag, paradigm};
use lanescope_otf2::meaning::RANK_PREFIX;
use rustc_hash::{FxHashMap, FxHashSet};

use super::catalog::{Catalog, DefinitionKind};
use crate::collector::{Collector, Membership, Name, Team};

#[derive(Clone)]
struct Group {
    places: Arc<[u32]>,
    ranks: Arc<[u32]>,
    /// Whether events name a member by its place, and not by its position in the group.
    has_global_members: bool,
}

struct Communicator {
    name: Name,
    /// The communicator's groups. An intercommunicator has two, and `MPI_COMM_SELF` has one with no
    /// members.
    groups: Vec<Group>,
}

#[derive(Default)]
pub struct Ranks {
    /// The rank in `MPI_COMM_WORLD` of each place. The two differ where an archive holds several
    /// jobs.
    ranks: Vec<u32>,
    /// The place of each process, by its location group.
    places: FxHashMap<u32, u32>,
    communicators: FxHashMap<u32, Communicator>,
    teams: Arc<[Team]>,
}

impl Ranks {
    /// Reads the definitions of groups and communicators. A name that comes again gets the
    /// communicator's id added, unless `has_unique_names` says that names are unique within each
    /// job.
    pub fn new(catalog: &Catalog, has_unique_names: bool, collector: &mut Collector) -> Self {
        let mut ranks = Self::default();
        let locations = catalog
            .all(DefinitionKind::Group)
            .find_map(|group| match group {
                Definition::Group {
                    kind: group::COMM_LOCATIONS,
                    paradigm: paradigm::MPI,
                    members,
                    ..
                } => Some(members),
                _ => None,
            });
        for (place, location) in (0..).zip(locations.into_iter().flatten()) {
            let group = match catalog.location(*location) {
                Some(Definition::Location { group, .. }) => Some(*group),
                _ => None,
            };
            ranks.places.extend(group.map(|group| (group, place)));
            ranks.ranks.push(
                group
                    .and_then(|group| rank_in_name(group, catalog))
                    .unwrap_or(place),
            );
        }
        let groups: FxHashMap<_, _> = catalog
            .all(DefinitionKind::Group)
            .filter_map(|group| ranks.group(group))
            .collect();
        let mut teams = Vec::new();
        let mut names = FxHashSet::default();
        for definition in catalog.all(DefinitionKind::Comm) {
            let (id, name, sides) = match *definition {
                Definition::Comm {
                    id, name, group, ..
                } => (id, name, vec![group]),
                Definition::InterComm {
                    id,
                    name,
                    first_group,
                    second_group,
                } => (id, name, vec![first_group, second_group]),
                _ => continue,
            };
            let Some(sides) = sides
                .iter()
                .map(|side| groups.get(side).cloned())
                .collect::<Option<Vec<_>>>()
            else {
                continue;
            };
            let name: Arc<str> = match catalog.filled_text(name) {
                Some(name) if names.insert(name.clone()) || has_unique_names => name.into(),
                name => format!("{}-{id}", name.as_deref().unwrap_or("comm")).into(),
            };
            let communicator = Communicator {
                name: collector.name(Site::named(&name)),
                groups: sides,
            };
            let parts = communicator
                .groups
                .iter()
                .map(|group| (group.places.clone(), group.ranks.clone()));
            teams.push(Team {
                name,
                groups: parts.collect(),
            });
            ranks.communicators.insert(id, communicator);
        }
        Self {
            teams: teams.into(),
            ..ranks
        }
    }

    fn group(&self, definition: &Definition) -> Option<(u32, Group)> {
        let Definition::Group {
            id,
            members,
            kind: group::COMM_GROUP | group::COMM_SELF,
            paradigm: paradigm::MPI,
            flags,
            ..
        } = definition
        else {
            return None;
        };
        let places: Arc<[u32]> = members.iter().map(|place| *place as u32).collect();
        let ranks = places
            .iter()
            .map(|place| self.ranks.get(*place as usize).copied())
            .collect::<Option<_>>()?;
        Some((
            *id,
            Group {
                places,
                ranks,
                has_global_members: flags & group_flag::GLOBAL_MEMBERS != 0,
            },
        ))
    }

    /// Returns the MPI identity of the process that is this location group.
    pub fn membership(&self, group: u32) -> Option<Membership> {
        let place = *self.places.get(&group)?;
        Some(Membership {
            teams: self.teams.clone(),
            place,
            rank: self.ranks[place as usize],
        })
    }

    /// Returns the communicator's name, and the rank in `MPI_COMM_WORLD` of whoever has `rank` in
    /// it.
    pub fn resolve(
        &self,
        comm: u32,
        rank: u32,
        own: Option<&Membership>,
    ) -> Option<(Name, Option<u32>)> {
        let Communicator { name, groups } = self.communicators.get(&comm)?;
        let group = match &groups[..] {
            [local, remote] if own.is_some_and(|own| local.places.contains(&own.place)) => remote,
            _ => &groups[0],
        };
        let peer = match group {
            Group { places, .. } if places.is_empty() => {
                own.filter(|_| rank == 0).map(|own| own.rank)
            }
            Group {
                has_global_members: true,
                ..
            } => self.ranks.get(rank as usize).copied(),
            Group { ranks, .. } => ranks.get(rank as usize).copied(),
        };
        Some((*name, peer))
    }
}

fn rank_in_name(group: u32, catalog: &Catalog) -> Option<u32> {
    let Definition::LocationGroup { name, .. } =
        catalog.get(DefinitionKind::LocationGroup, group)?
    else {
        return None;
    };
    catalog.text(*name)?.strip_prefix(RANK_PREFIX)?.parse().ok()
}
