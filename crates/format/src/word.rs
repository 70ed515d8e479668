//! The eight bytes that open every event. A call or a return needs no more.

use crate::record::SiteId;
use crate::time::Ticks;

/// What an event is: a tag in the low two bits, and its argument above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// A function begins; the argument is its site.
    Enter,
    /// A function ends; the argument is its site.
    Exit,
    /// A [`Record`](crate::record::Record) follows; the argument is its length in bytes.
    Record,
    /// Only time passes; the argument holds the bits of the delta above the 32nd.
    Wait,
}

impl Head {
    /// Whether the event is an entry or an exit. This holds for the bitwise or of several heads
    /// only if it holds for each.
    #[inline]
    pub const fn is_call(self) -> bool {
        self.0 & 2 == 0
    }

    pub const MAX_ARGUMENT: u32 = u32::MAX >> 2;

    #[inline]
    pub const fn new(tag: Tag, argument: u32) -> Self {
        Self(argument << 2 | tag as u32)
    }

    #[inline]
    pub const fn enter(site: SiteId) -> Self {
        Self::new(Tag::Enter, site.0)
    }

    #[inline]
    pub const fn exit(site: SiteId) -> Self {
        Self::new(Tag::Exit, site.0)
    }

    #[inline]
    pub const fn tag(self) -> Tag {
        match self.0 & 3 {
            0 => Tag::Enter,
            1 => Tag::Exit,
            2 => Tag::Record,
            _ => Tag::Wait,
        }
    }

    #[inline]
    pub const fn argument(self) -> u32 {
        self.0 >> 2
    }

    /// How many words the event takes in a chunk, this one included.
    #[inline]
    pub const fn words(self) -> usize {
        match self.tag() {
            Tag::Record => 1 + (self.argument() as usize).div_ceil(size_of::<Word>()),
            _ => 1,
        }
    }
}

/// The unit of a chunk: an event's first eight bytes, or eight bytes of its record.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub struct Word {
    pub head: Head,
    /// Ticks since the previous event of the chunk.
    pub delta: u32,
}

const _: () = assert!(size_of::<Word>() == 8);

impl Word {
    /// The ticks since the previous event.
    #[inline]
    pub const fn elapsed(self) -> u64 {
        match self.head.tag() {
            Tag::Wait => (self.head.argument() as u64) << 32 | self.delta as u64,
            _ => self.delta as u64,
        }
    }
}

/// Splits whole events off the front of `words`: each first word, with the words of its record.
pub fn events(mut words: &[Word]) -> impl Iterator<Item = (Word, &[Word])> {
    std::iter::from_fn(move || {
        let first = *words.first()?;
        let (event, rest) = words.split_at_checked(first.head.words())?;
        words = rest;
        Some((first, &event[1..]))
    })
}

/// The time of the last of `words`, whose first delta counts from `base`.
pub fn time_after(Ticks(mut ticks): Ticks, mut words: &[Word]) -> Ticks {
    while let Some((first, record)) = events(words).next() {
        // Walking event by event must wait for each word to find the next. A group of plain calls
        // is summed by vector code instead.
        let calls = words.first_chunk::<32>().filter(|group| {
            first.head.is_call()
                && Head(group.iter().fold(0, |all, word| all | word.head.0)).is_call()
        });
        let (elapsed, len) = match calls {
            Some(calls) => (
                calls.iter().map(|call| u64::from(call.delta)).sum(),
                calls.len(),
            ),
            None => (first.elapsed(), 1 + record.len()),
        };
        ticks = ticks.wrapping_add(elapsed);
        words = &words[len..];
    }
    Ticks(ticks)
}

/// Lays out an encoded record as the words of an event.
pub fn of_record(record: &[u8], delta: u32) -> impl Iterator<Item = Word> {
    let words = record.chunks(size_of::<Word>()).map(|chunk| {
        let mut halves = [[0; 4]; 2];
        halves.as_flattened_mut()[..chunk.len()].copy_from_slice(chunk);
        Word {
            head: Head(u32::from_ne_bytes(halves[0])),
            delta: u32::from_ne_bytes(halves[1]),
        }
    });
    [Word {
        head: Head::new(Tag::Record, record.len() as u32),
        delta,
    }]
    .into_iter()
    .chain(words)
}

pub fn as_bytes(words: &[Word]) -> &[u8] {
    // SAFETY: a word is two integers with no padding.
    unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words)) }
}
