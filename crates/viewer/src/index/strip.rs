//! A strip: items that follow each other in time without overlap, under a tree of groups that sum
//! them up.
//!
//! A reader opens only the groups that it cannot take whole. The groups of one height are disjoint,
//! so a picture opens no more of them than it has pixels. The members of sibling groups lie side by
//! side in the file, and take one read.

use serde::{Deserialize, Serialize};

use super::encoding::Encoded;
use super::events::EventRef;
use super::file::{Extent, Writer};
use super::labels::LabelId;
use crate::time::Window;

/// The members of a group, and the groups of a page.
const FAN_OUT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub start_ns: i64,
    pub end_ns: i64,
    pub label: LabelId,
    /// A counter's value, which holds until the next.
    pub reading: Option<f64>,
    /// Where the store has the item, unless it is derived.
    pub event: Option<EventRef>,
}

impl Item {
    pub fn duration_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }

    pub fn touches(&self, window: Window) -> bool {
        window.touches(self.start_ns, self.end_ns)
    }

    #[inline]
    pub fn summary(&self) -> Summary {
        Summary {
            start_ns: self.start_ns,
            end_ns: self.end_ns,
            busy_ns: self.duration_ns(),
            longest_ns: self.duration_ns(),
            label: self.label,
            readings: self.reading.map(|value| (value, value)),
        }
    }
}

/// All that a picture needs of some neighbouring items.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub start_ns: i64,
    pub end_ns: i64,
    /// The sum of the items' durations.
    pub busy_ns: i64,
    pub longest_ns: i64,
    /// The label of the longest item.
    pub label: LabelId,
    /// A counter's least and greatest reading.
    pub readings: Option<(f64, f64)>,
}

impl Summary {
    pub fn touches(&self, window: Window) -> bool {
        window.touches(self.start_ns, self.end_ns)
    }

    #[inline]
    fn absorb(&mut self, next: &Self) {
        self.end_ns = next.end_ns;
        self.busy_ns += next.busy_ns;
        if next.longest_ns > self.longest_ns {
            self.longest_ns = next.longest_ns;
            self.label = next.label;
        }
        if let Some(((low, high), (least, greatest))) = self.readings.as_mut().zip(next.readings) {
            *low = low.min(least);
            *high = high.max(greatest);
        }
    }
}

/// Two or more events that are neighbours both in a strip and in a block of the store, and that
/// together last no longer than their [grain](super::events::Series::grain_ns).
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub summary: Summary,
    pub first: EventRef,
    pub count: u32,
}

/// A member of the lowest groups.
#[derive(Clone, Copy, Debug)]
pub enum Leaf {
    Item(Item),
    Burst(Burst),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Group {
    pub summary: Summary,
    /// The [bit](LabelId::bit) of each listed item's label. Events within bursts set none.
    pub label_bits: u64,
    pub(super) members: Extent,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Strip {
    /// Where in its lane it is drawn, from the top. Calls and markers have a strip each on a level.
    pub level: u32,
    pub root: Group,
    /// This is 0 if the members of `root` are leaves.
    pub(super) height: u8,
}

/// The groups that are being filled at one height, and the bytes of their members.
#[derive(Default)]
struct Page {
    bytes: Vec<u8>,
    /// The groups' extents count from the start of `bytes`.
    groups: Vec<Group>,
    /// How many more members the last group takes.
    room: usize,
}

impl Page {
    fn is_full(&self) -> bool {
        self.room == 0 && self.groups.len() == FAN_OUT
    }

    fn push(&mut self, member: &impl Encoded, summary: &Summary, label_bits: u64) {
        let before_ns = match self.groups.last_mut() {
            Some(group) if self.room > 0 => {
                let before_ns = group.summary.end_ns;
                group.summary.absorb(summary);
                group.label_bits |= label_bits;
                before_ns
            }
            _ => {
                self.room = FAN_OUT;
                let members = Extent {
                    offset: self.bytes.len() as u64,
                    len: 0,
                };
                self.groups.push(Group {
                    summary: *summary,
                    label_bits,
                    members,
                });
                summary.start_ns
            }
        };
        self.room -= 1;
        member.encode(before_ns, &mut self.bytes);
    }

    /// Empties the page into the file, and returns its groups with their extents there.
    fn write_out(&mut self, file: &Writer) -> Vec<Group> {
        let page = file.append(&self.bytes);
        let mut groups = std::mem::take(&mut self.groups);
        let mut end = page.len;
        for Group { members, .. } in groups.iter_mut().rev() {
            let start = members.offset;
            *members = Extent {
                offset: page.offset + start,
                len: end - start,
            };
            end = start;
        }
        self.bytes.clear();
        self.room = 0;
        groups
    }
}

#[derive(Default)]
pub struct StripWriter {
    /// One page for each height of the tree.
    pages: Vec<Page>,
    /// The latest leaf, which is kept back since the next item may join it.
    latest: Option<Leaf>,
    /// The grain of the latest item. All items of a burst have the same.
    grain_ns: i64,
}

impl StripWriter {
    pub fn is_empty(&self) -> bool {
        self.latest.is_none()
    }

    /// Whether the item comes after all that the strip has.
    #[inline]
    pub fn takes(&self, item: &Item) -> bool {
        match &self.latest {
            None => true,
            Some(Leaf::Item(latest)) => item.start_ns >= latest.end_ns,
            Some(Leaf::Burst(latest)) => item.start_ns >= latest.summary.end_ns,
        }
    }

    /// Adds an item that the strip [takes](Self::takes). A burst with it may last up to `grain_ns`.
    #[inline]
    pub fn push(&mut self, item: &Item, grain_ns: i64, file: &Writer) {
        let has_same_grain = std::mem::replace(&mut self.grain_ns, grain_ns) == grain_ns;
        let joins = |first: EventRef, count: u32, start_ns: i64| {
            has_same_grain
                && item.end_ns - start_ns <= grain_ns
                && item.event == Some(first.after(count))
        };
        match &mut self.latest {
            Some(Leaf::Burst(burst)) if joins(burst.first, burst.count, burst.summary.start_ns) => {
                burst.summary.absorb(&item.summary());
                burst.count += 1;
            }
            &mut Some(Leaf::Item(
                latest @ Item {
                    event: Some(first), ..
                },
            )) if joins(first, 1, latest.start_ns) => {
                let mut summary = latest.summary();
                summary.absorb(&item.summary());
                self.latest = Some(Leaf::Burst(Burst {
                    summary,
                    first,
                    count: 2,
                }));
            }
            latest => {
                if let Some(complete) = latest.replace(Leaf::Item(*item)) {
                    self.write_leaf(&complete, file);
                }
            }
        }
    }

    fn write_leaf(&mut self, leaf: &Leaf, file: &Writer) {
        let page = self.page_with_room(0, file);
        match leaf {
            Leaf::Item(item) => page.push(leaf, &item.summary(), item.label.bit()),
            Leaf::Burst(burst) => page.push(leaf, &burst.summary, 0),
        }
    }

    fn page_with_room(&mut self, height: usize, file: &Writer) -> &mut Page {
        match self.pages.get(height) {
            None => self.pages.push(Page::default()),
            Some(page) if page.is_full() => self.raise(height, file),
            Some(_) => {}
        }
        &mut self.pages[height]
    }

    /// Writes a page, whose groups become the members of one group above.
    #[cold]
    fn raise(&mut self, height: usize, file: &Writer) {
        for group in self.pages[height].write_out(file) {
            self.page_with_room(height + 1, file)
                .push(&group, &group.summary, group.label_bits);
        }
    }

    /// Returns `None` for a strip that has no items.
    pub fn finish(mut self, level: u32, file: &Writer) -> Option<Strip> {
        let latest = self.latest?;
        self.write_leaf(&latest, file);
        let mut height = 0;
        while height + 1 < self.pages.len() || self.pages[height].groups.len() > 1 {
            self.raise(height, file);
            height += 1;
        }
        Some(Strip {
            level,
            root: self.pages[height].write_out(file).pop()?,
            height: height as u8,
        })
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::{Cursor, Direction, Reader};
    use super::*;

    /// Writes a strip of items, each given as the gap before it, its duration and its label. They
    /// count as the events of one block, in this order.
    pub fn strip_of(
        shapes: impl IntoIterator<Item = (i64, i64, u32)>,
        grain_ns: i64,
    ) -> (Vec<Item>, Strip, Reader) {
        let file = Writer::new(tempfile::tempfile().unwrap());
        let mut writer = StripWriter::default();
        let mut end_ns = -500;
        let items = (0..)
            .zip(shapes)
            .map(|(position, (gap_ns, duration_ns, label))| {
                end_ns += gap_ns + duration_ns;
                let item = Item {
                    start_ns: end_ns - duration_ns,
                    end_ns,
                    label: LabelId(label),
                    reading: None,
                    event: Some(EventRef { block: 3, position }),
                };
                writer.push(&item, grain_ns, &file);
                // Other strips write to the same file in between.
                file.append(b"x");
                item
            });
        (
            items.collect(),
            writer.finish(0, &file).unwrap(),
            file.reader().unwrap(),
        )
    }

    fn items_within(mut cursor: Cursor, all: &[Item], window: Window) -> Vec<Item> {
        let store = |burst: &Burst| {
            Ok(all[burst.first.position as usize..][..burst.count as usize].to_vec())
        };
        std::iter::from_fn(|| cursor.next_within(window, &store).unwrap()).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_window_gives_just_the_items_that_touch_it(
            shapes in prop::collection::vec((0..9_i64, 0..9_i64, 0..200_u32), 97),
            count in prop::sample::select(vec![1, 15, 16, 17, 256, 257, 272, 4096, 4097, 4353, 9000]),
            grain_ns in prop::sample::select(vec![-1, 0, 12, 300]),
            (from, len) in (0.0..1.0, 0..3000_i64),
        ) {
            let (items, strip, file) = strip_of(shapes.into_iter().cycle().take(count), grain_ns);
            prop_assert_eq!(strip.root.summary.busy_ns, items.iter().map(Item::duration_ns).sum::<i64>());
            let from_ns = items[(from * count as f64) as usize].end_ns;
            for window in [Window { from_ns, to_ns: from_ns + len }, Window::ALL] {
                let read = |direction| items_within(Cursor::new(&strip, &file, direction), &items, window);
                let mut expected: Vec<_> = items.iter().copied().filter(|item| item.touches(window)).collect();
                prop_assert_eq!(&read(Direction::Forwards), &expected);
                expected.reverse();
                prop_assert_eq!(read(Direction::Backwards), expected);
            }
        }
    }

    #[test]
    fn dense_events_take_a_leaf_for_each_grain() {
        let (_, strip, file) = strip_of(std::iter::repeat_n((5, 5, 0), 10_000), 1000);
        let mut cursor = Cursor::new(&strip, &file, Direction::Forwards);
        assert_eq!(
            std::iter::from_fn(|| cursor.next_leaf(|_| true).unwrap()).count(),
            100
        );
    }
}
