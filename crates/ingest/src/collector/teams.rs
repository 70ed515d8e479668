//! MPI's communicators. All ranks share one list of them, since a row for each would grow as the
//! square.

use std::sync::Arc;

use lanescope_model::Communicator;

/// Members by their places, which no two processes share, and by their ranks in `MPI_COMM_WORLD`.
type Group = (Arc<[u32]>, Arc<[u32]>);

pub struct Team {
    pub name: Arc<str>,
    /// An intercommunicator has two. One with no members is each rank by itself.
    pub groups: Vec<Group>,
}

pub struct Membership {
    pub teams: Arc<[Team]>,
    pub place: u32,
    pub rank: u32,
}

impl Membership {
    pub fn rows(&self) -> impl Iterator<Item = Communicator> {
        self.teams.iter().filter_map(|team| {
            let members = match &team.groups[..] {
                [(places, _)] if places.is_empty() => vec![self.rank],
                groups
                    if !groups
                        .iter()
                        .any(|(places, _)| places.contains(&self.place)) =>
                {
                    return None;
                }
                [(_, ranks)] => ranks.to_vec(),
                groups => {
                    let mut both: Vec<_> = groups
                        .iter()
                        .flat_map(|(_, ranks)| ranks.iter().copied())
                        .collect();
                    both.sort_unstable();
                    both
                }
            };
            Some(Communicator {
                name: team.name.clone(),
                rank: self.rank,
                members,
            })
        })
    }
}
