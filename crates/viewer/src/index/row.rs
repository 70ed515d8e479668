//! A row: items that follow each other in time without overlap, under a tree of groups that sum them up.
//!
//! A reader opens only the groups that it cannot take whole. The groups of one height are disjoint, so a picture
//! opens no more of them than it has pixels. The members of sibling groups lie side by side, and take one read.

use std::io;

use serde::{Deserialize, Serialize};

use super::file::{Extent, Reader, Writer, damaged};
use super::labels::LabelId;
use super::packing::Packed;

const FAN_OUT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item {
    pub start_ns: i64,
    pub end_ns: i64,
    pub label: LabelId,
    pub extra: Extra,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Extra {
    None,
    Reading(f64),
    /// Where its [`Detail`](super::Detail) lies.
    Detail(Extent),
}

impl Item {
    pub fn duration_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }

    pub fn as_group(&self) -> Group {
        Group {
            start_ns: self.start_ns,
            end_ns: self.end_ns,
            busy_ns: self.duration_ns(),
            longest_ns: self.duration_ns(),
            label: self.label,
            label_bits: self.label.bit(),
            readings: if let Extra::Reading(value) = self.extra {
                Some((value, value))
            } else {
                None
            },
            members: Extent::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Group {
    pub start_ns: i64,
    pub end_ns: i64,
    pub busy_ns: i64,
    pub longest_ns: i64,
    /// The longest item's.
    pub label: LabelId,
    /// Has the [bit](LabelId::bit) of each item's label.
    pub label_bits: u64,
    /// The least and the greatest.
    pub readings: Option<(f64, f64)>,
    pub(super) members: Extent,
}

impl Group {
    pub fn touches(&self, from_ns: i64, to_ns: i64) -> bool {
        self.start_ns <= to_ns && self.end_ns >= from_ns
    }

    #[inline]
    fn absorb(&mut self, next: &Self) {
        self.end_ns = next.end_ns;
        self.busy_ns += next.busy_ns;
        self.label_bits |= next.label_bits;
        if next.longest_ns > self.longest_ns {
            (self.longest_ns, self.label) = (next.longest_ns, next.label);
        }
        if let Some(((low, high), (least, greatest))) = self.readings.as_mut().zip(next.readings) {
            (*low, *high) = (low.min(least), high.max(greatest));
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Row {
    /// Where in its lane it is drawn, from the top. Calls and markers have a row each on one level.
    pub level: u32,
    pub whole: Group,
    /// 0 if the members of `whole` are items.
    height: u8,
}

/// The page that is being filled at one height.
#[derive(Default)]
struct Page {
    bytes: Vec<u8>,
    /// Their extents count from the start of `bytes`.
    groups: Vec<Group>,
    /// How many more members the last group takes.
    room: usize,
}

impl Page {
    fn is_full(&self) -> bool {
        self.room == 0 && self.groups.len() == FAN_OUT
    }

    /// `write` is given the end of the member before, from which this one's times count.
    #[inline]
    fn push(&mut self, member: &Group, write: impl FnOnce(i64, &mut Vec<u8>)) {
        let before_ns = match self.groups.last_mut() {
            Some(group) if self.room > 0 => {
                let before_ns = group.end_ns;
                group.absorb(member);
                before_ns
            }
            _ => {
                self.room = FAN_OUT;
                self.groups.push(Group {
                    members: Extent {
                        offset: self.bytes.len() as u64,
                        len: 0,
                    },
                    ..*member
                });
                member.start_ns
            }
        };
        self.room -= 1;
        write(before_ns, &mut self.bytes);
    }

    fn write_out(&mut self, file: &Writer) -> Vec<Group> {
        let (mut groups, page) = (std::mem::take(&mut self.groups), file.append(&self.bytes));
        groups
            .iter_mut()
            .rev()
            .fold(page.len, |end, Group { members, .. }| {
                let start = members.offset;
                *members = Extent {
                    offset: page.offset + start,
                    len: end - start,
                };
                start
            });
        self.bytes.clear();
        self.room = 0;
        groups
    }
}

pub struct RowWriter {
    /// By height.
    pages: Vec<Page>,
    end_ns: i64,
}

impl Default for RowWriter {
    fn default() -> Self {
        Self {
            pages: Vec::new(),
            end_ns: i64::MIN,
        }
    }
}

impl RowWriter {
    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    pub fn takes(&self, item: &Item) -> bool {
        item.start_ns >= self.end_ns
    }

    /// The row must [take](Self::takes) it.
    #[inline]
    pub fn push(&mut self, item: &Item, file: &Writer) {
        self.end_ns = item.end_ns;
        self.page_with_room(0, file)
            .push(&item.as_group(), |before_ns, out| item.pack(before_ns, out));
    }

    #[inline]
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
                .push(&group, |before_ns, out| group.pack(before_ns, out));
        }
    }

    pub fn finish(mut self, level: u32, file: &Writer) -> Option<Row> {
        let mut height = 0;
        while height + 1 < self.pages.len() || self.pages.get(height)?.groups.len() > 1 {
            self.raise(height, file);
            height += 1;
        }
        Some(Row {
            level,
            whole: self.pages[height].write_out(file).pop()?,
            height: height as u8,
        })
    }
}

/// Siblings that a cursor has yet to look at.
#[derive(Default)]
struct Siblings {
    /// The next one last.
    groups: Vec<Group>,
    /// Of all their members, which are read when the first is opened.
    extent: Extent,
    bytes: Vec<u8>,
}

/// Walks a row's items in order of time, or against it.
pub struct Cursor<'a> {
    file: &'a Reader,
    is_backwards: bool,
    /// By height.
    pending: Vec<Siblings>,
    items: Vec<Item>,
}

impl Row {
    pub fn forwards<'a>(&self, file: &'a Reader) -> Cursor<'a> {
        let top = Siblings {
            groups: vec![self.whole],
            extent: self.whole.members,
            bytes: Vec::new(),
        };
        let pending = (0..self.height)
            .map(|_| Siblings::default())
            .chain([top])
            .collect();
        Cursor {
            file,
            is_backwards: false,
            pending,
            items: Vec::new(),
        }
    }

    pub fn backwards<'a>(&self, file: &'a Reader) -> Cursor<'a> {
        Cursor {
            is_backwards: true,
            ..self.forwards(file)
        }
    }
}

impl Cursor<'_> {
    /// The next item in a group that `opens` wants, as it wants all the groups around that.
    #[inline]
    pub fn next(&mut self, mut opens: impl FnMut(&Group) -> bool) -> io::Result<Option<Item>> {
        while self.items.is_empty() {
            let mut heights = self.pending.iter_mut().enumerate();
            let Some((height, group)) =
                heights.find_map(|(height, it)| Some((height, it.groups.pop()?)))
            else {
                return Ok(None);
            };
            if opens(&group) {
                self.open(height, &group)?;
            }
        }
        Ok(self.items.pop())
    }

    /// The next item that touches the window.
    #[inline]
    pub fn next_within(&mut self, from_ns: i64, to_ns: i64) -> io::Result<Option<Item>> {
        loop {
            match self.next(|group| group.touches(from_ns, to_ns))? {
                Some(item) if item.start_ns > to_ns || item.end_ns < from_ns => {}
                next => return Ok(next),
            }
        }
    }

    fn open(&mut self, height: usize, group: &Group) -> io::Result<()> {
        let (below, above) = self.pending.split_at_mut(height);
        let Siblings { extent, bytes, .. } = &mut above[0];
        if bytes.is_empty() {
            self.file.read_into(*extent, bytes)?;
        }
        let [start, end] =
            [group.members.offset, group.members.end()].map(|at| at.wrapping_sub(extent.offset));
        let bytes = bytes
            .get(start as usize..end as usize)
            .ok_or_else(damaged)?;
        let Some(members) = below.last_mut() else {
            return unpack_all(bytes, group.start_ns, self.is_backwards, &mut self.items);
        };
        unpack_all(
            bytes,
            group.start_ns,
            self.is_backwards,
            &mut members.groups,
        )?;
        let extents = || members.groups.iter().map(|group| group.members);
        let offset = extents().map(|it| it.offset).min().unwrap_or(0);
        members.extent = Extent {
            offset,
            len: extents().map(|it| it.end() - offset).max().unwrap_or(0),
        };
        members.bytes.clear();
        Ok(())
    }
}

/// Leaves the one to be taken first at the end of `out`.
fn unpack_all<T: Packed>(
    mut bytes: &[u8],
    mut before_ns: i64,
    is_backwards: bool,
    out: &mut Vec<T>,
) -> io::Result<()> {
    while !bytes.is_empty() {
        out.push(T::unpack(&mut bytes, &mut before_ns).ok_or_else(damaged)?);
    }
    if !is_backwards {
        out.reverse();
    }
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Of items with these gaps before them, durations and labels.
    pub fn row_of(shapes: impl IntoIterator<Item = (i64, i64, u32)>) -> (Vec<Item>, Row, Reader) {
        let (file, mut writer, mut end_ns) = (
            Writer::new(tempfile::tempfile().unwrap()),
            RowWriter::default(),
            -500,
        );
        let items = shapes.into_iter().map(|(gap_ns, duration_ns, label)| {
            end_ns += gap_ns + duration_ns;
            let item = Item {
                start_ns: end_ns - duration_ns,
                end_ns,
                label: LabelId(label),
                extra: Extra::None,
            };
            writer.push(&item, &file);
            // As another row would.
            file.append(b"x");
            item
        });
        (
            items.collect(),
            writer.finish(0, &file).unwrap(),
            file.reader().unwrap(),
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_window_gives_just_the_items_that_touch_it(
            shapes in prop::collection::vec((0..9_i64, 0..9_i64, 0..200_u32), 97),
            count in prop::sample::select(vec![1, 15, 16, 17, 256, 257, 272, 4096, 4097, 4353, 9000]),
            (from, len) in (0.0..1.0, 0..3000_i64),
        ) {
            let (items, row, file) = row_of(shapes.into_iter().cycle().take(count));
            prop_assert_eq!(row.whole.busy_ns, items.iter().map(Item::duration_ns).sum::<i64>());
            let from_ns = items[(from * count as f64) as usize].end_ns;
            for (from_ns, to_ns) in [(from_ns, from_ns + len), (i64::MIN, i64::MAX)] {
                let all = |mut cursor: Cursor| Vec::from_iter(std::iter::from_fn(|| cursor.next_within(from_ns, to_ns).unwrap()));
                let mut expected: Vec<_> = items.iter().copied().filter(|it| it.as_group().touches(from_ns, to_ns)).collect();
                prop_assert_eq!(&all(row.forwards(&file)), &expected);
                expected.reverse();
                prop_assert_eq!(all(row.backwards(&file)), expected);
            }
        }
    }
}
