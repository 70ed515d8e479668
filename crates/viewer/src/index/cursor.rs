//! Walks a strip in order of time or against it, opening only the groups that its caller wants.

use std::io;

use anyhow::Result;

use super::encoding::Encoded;
use super::file::{Extent, Reader, damaged};
use super::strip::{Burst, Group, Item, Leaf, Strip, Summary};
use crate::time::Window;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forwards,
    Backwards,
}

/// Sibling groups that a cursor has yet to look at.
#[derive(Default)]
struct Siblings {
    /// The next one comes last.
    groups: Vec<Group>,
    /// Where the members of all the siblings lie. They are read when the first is opened.
    extent: Extent,
    bytes: Vec<u8>,
}

pub struct Cursor<'a> {
    file: &'a Reader,
    direction: Direction,
    /// The groups still to come at each height of the tree.
    pending: Vec<Siblings>,
    /// The rest of the lowest group, and of the burst, that were opened last. The next comes last.
    leaves: Vec<Leaf>,
    burst_items: Vec<Item>,
}

impl<'a> Cursor<'a> {
    pub fn new(strip: &Strip, file: &'a Reader, direction: Direction) -> Self {
        let top = Siblings {
            groups: vec![strip.root],
            extent: strip.root.members,
            bytes: Vec::new(),
        };
        let pending = (0..strip.height)
            .map(|_| Siblings::default())
            .chain([top])
            .collect();
        Self {
            file,
            direction,
            pending,
            leaves: Vec::new(),
            burst_items: Vec::new(),
        }
    }

    /// The next leaf for which `opens` wants all the groups above it. This reads only the index.
    #[inline]
    pub fn next_leaf(&mut self, mut opens: impl FnMut(&Group) -> bool) -> io::Result<Option<Leaf>> {
        while self.leaves.is_empty() {
            let mut heights = self.pending.iter_mut().enumerate();
            let lowest =
                heights.find_map(|(height, siblings)| Some((height, siblings.groups.pop()?)));
            let Some((height, group)) = lowest else {
                return Ok(None);
            };
            if opens(&group) {
                self.open(height, &group)?;
            }
        }
        Ok(self.leaves.pop())
    }

    /// The next item for which `opens` wants all the groups above it, and its burst if it has one.
    /// `items_of` reads a burst's items from the store.
    pub fn next_item(
        &mut self,
        mut opens: impl FnMut(&Summary) -> bool,
        items_of: &impl Fn(&Burst) -> Result<Vec<Item>>,
    ) -> Result<Option<Item>> {
        while self.burst_items.is_empty() {
            match self.next_leaf(|group| opens(&group.summary))? {
                None => return Ok(None),
                Some(Leaf::Item(item)) => return Ok(Some(item)),
                Some(Leaf::Burst(burst)) if opens(&burst.summary) => {
                    self.burst_items = items_of(&burst)?;
                    self.direction.put_next_last(&mut self.burst_items);
                }
                Some(Leaf::Burst(_)) => {}
            }
        }
        Ok(self.burst_items.pop())
    }

    /// The next item that touches the window.
    pub fn next_within(
        &mut self,
        window: Window,
        items_of: &impl Fn(&Burst) -> Result<Vec<Item>>,
    ) -> Result<Option<Item>> {
        loop {
            match self.next_item(|summary| summary.touches(window), items_of)? {
                Some(item) if !item.touches(window) => {}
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
        let start = group.members.offset.wrapping_sub(extent.offset) as usize;
        let end = group.members.end().wrapping_sub(extent.offset) as usize;
        let bytes = bytes.get(start..end).ok_or_else(damaged)?;
        let Some(members) = below.last_mut() else {
            return decode_all(bytes, group, self.direction, &mut self.leaves);
        };
        decode_all(bytes, group, self.direction, &mut members.groups)?;
        let extents = || members.groups.iter().map(|group| group.members);
        let offset = extents().map(|extent| extent.offset).min().unwrap_or(0);
        let end = extents().map(Extent::end).max().unwrap_or(0);
        members.extent = Extent {
            offset,
            len: end - offset,
        };
        members.bytes.clear();
        Ok(())
    }
}

impl Direction {
    /// Reorders what is in order of time, so that popping it goes in this direction.
    fn put_next_last<T>(self, members: &mut [T]) {
        if self == Self::Forwards {
            members.reverse();
        }
    }
}

fn decode_all<T: Encoded>(
    mut bytes: &[u8],
    group: &Group,
    direction: Direction,
    members: &mut Vec<T>,
) -> io::Result<()> {
    let mut before_ns = group.summary.start_ns;
    while !bytes.is_empty() {
        members.push(T::decode(&mut bytes, &mut before_ns).ok_or_else(damaged)?);
    }
    direction.put_next_last(members);
    Ok(())
}
