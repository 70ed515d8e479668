//! Sums time by cause and place.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use crate::tally::{Key, Tally};
use crate::why::cause::Cause;
use crate::why::process::places::{Name, Places};
use crate::why::process::tree::Blame;
use crate::why::{CauseTime, Place, PlaceTime};

const MAX_PLACES_SHOWN: usize = 10;

impl Key for Blame {
    fn overflow(&self) -> Self {
        (self.0, Name::FURTHER.into())
    }
}

/// The time that has been charged to each cause and place, for one device or host.
#[derive(Default)]
pub struct Ledger(Tally<Blame, i64>);

impl Ledger {
    pub fn charge(&mut self, blame: Blame, time_ns: i64) -> io::Result<()> {
        if time_ns > 0 {
            self.0.add(blame, time_ns);
            self.0.make_room()?;
        }
        Ok(())
    }

    /// Returns the causes with the largest first, each with its largest places.
    pub fn into_causes(self, places: &Places) -> io::Result<Vec<CauseTime>> {
        let mut rows = self.0.into_rows()?;
        // In this order, the texts that are in a file are read from it in one pass.
        rows.sort_unstable_by_key(|((_, place_key), _)| *place_key);
        let mut by_cause = BTreeMap::<Cause, BTreeMap<Place, Group>>::new();
        for ((cause, place_key), idle_ns) in rows {
            let place = places.place(place_key)?;
            // One line launches many kernels, and one `.item()` makes several calls. They are one
            // place.
            let key = if place_key.is_users() {
                Place {
                    name: String::new(),
                    ..place.clone()
                }
            } else {
                place.clone()
            };
            let group = by_cause
                .entry(cause)
                .or_default()
                .entry(key)
                .or_insert(Group {
                    whole: PlaceTime {
                        place: place.clone(),
                        idle_ns: 0,
                    },
                    largest_ns: 0,
                });
            group.whole.idle_ns += idle_ns;
            if idle_ns > group.largest_ns {
                group.whole.place = place;
                group.largest_ns = idle_ns;
            }
        }
        let causes = by_cause.into_iter().map(|(cause, groups)| {
            let mut places: Vec<_> = groups.into_values().map(|group| group.whole).collect();
            let idle_ns = places.iter().map(|place| place.idle_ns).sum();
            // The row that many small places share is no place to look at, however large it is.
            places.sort_by_key(|row| (row.place.is_overflow(), Reverse(row.idle_ns)));
            places.truncate(MAX_PLACES_SHOWN);
            CauseTime {
                cause,
                place: places[0].place.clone(),
                idle_ns,
                advice: cause.advice(),
                places,
            }
        });
        let mut causes: Vec<_> = causes.collect();
        causes.sort_by_key(|cause| Reverse(cause.idle_ns));
        Ok(causes)
    }
}

/// The rows that are shown as one place, which goes by the name of the largest.
struct Group {
    whole: PlaceTime,
    largest_ns: i64,
}
