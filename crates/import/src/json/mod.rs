//! Cuts a stream of JSON into values, for serde to parse one at a time. So one damaged event costs only
//! itself, a cut file gives what it holds, and the limits apply before anything is allocated.

mod mend;
mod scalar;

use std::io::BufRead;

use serde::de::DeserializeOwned;

pub use self::mend::mended;
pub use self::scalar::Scalar;

const MAX_DEPTH: usize = 128;
pub const MAX_VALUE_LEN: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Limit {
    #[error("it nests deeper than the limit of {MAX_DEPTH}")]
    Depth,
    #[error("an event is larger than the limit of {} MiB", MAX_VALUE_LEN >> 20)]
    Length,
}

pub struct Values<R> {
    input: R,
    value: Vec<u8>,
    is_cut: bool,
}

impl<R: BufRead> Values<R> {
    pub fn new(input: R) -> Self {
        Self { input, value: Vec::new(), is_cut: false }
    }

    /// The input ended within a value, or could not be read to its end.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// The next byte that is neither space nor separator.
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            let bytes = buffered(&mut self.input, &mut self.is_cut)?;
            let skipped = bytes.iter().take_while(|byte| is_separator(**byte)).count();
            let next = bytes.get(skipped).copied();
            self.input.consume(skipped);
            if next.is_some() {
                return next;
            }
        }
    }

    /// Steps over `bracket`, if it comes next.
    pub fn accept(&mut self, bracket: u8) -> bool {
        let is_next = self.peek() == Some(bracket);
        self.input.consume(is_next.into());
        is_next
    }

    /// The text of the next value, which need not be valid.
    pub fn take(&mut self) -> Result<Option<&[u8]>, Limit> {
        Ok(self.advance(true)?.then_some(&self.value))
    }

    /// Passes a value of any length.
    pub fn skip(&mut self) -> Result<(), Limit> {
        self.advance(false).map(drop)
    }

    /// The next value, if it is a `T`.
    pub fn parse<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Limit> {
        let parse = |text| serde_json::from_slice(text).or_else(|_| serde_json::from_str(&mended(text))).ok();
        Ok(self.take()?.and_then(parse))
    }

    /// Goes through an object. `visit` must take or skip each member's value.
    pub fn members<E: From<Limit>>(
        &mut self,
        mut visit: impl FnMut(&str, &mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.within(*b"{}", |values| values.parse::<String>()?.map_or(Ok(()), |key| visit(&key, values)))
    }

    /// Goes through an array. `visit` must take or skip each item.
    pub fn items<E: From<Limit>>(&mut self, visit: impl FnMut(&mut Self) -> Result<(), E>) -> Result<(), E> {
        self.within(*b"[]", visit)
    }

    pub fn count_items(&mut self) -> Result<u64, Limit> {
        let mut count = 0;
        self.items(|values| {
            count += 1;
            values.skip()
        })?;
        Ok(count)
    }

    fn within<E: From<Limit>>(
        &mut self,
        [open, close]: [u8; 2],
        mut visit: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        if !self.accept(open) {
            return Ok(self.skip()?);
        }
        while self.peek().is_some_and(|next| next != close) {
            visit(self)?;
        }
        self.is_cut |= !self.accept(close);
        Ok(())
    }

    fn advance(&mut self, keeps: bool) -> Result<bool, Limit> {
        self.value.clear();
        let Some(first) = self.peek() else { return Ok(false) };
        let mut end = ValueEnd { is_word: !matches!(first, b'{' | b'[' | b'"'), ..ValueEnd::default() };
        while let Some(bytes) = buffered(&mut self.input, &mut self.is_cut) {
            let found = end.find(bytes)?;
            let len = found.unwrap_or(bytes.len());
            if keeps {
                if self.value.len() + len > MAX_VALUE_LEN {
                    // A crash can leave a file with a tail of zeros.
                    if self.value.ends_with(&[0]) {
                        break;
                    }
                    return Err(Limit::Length);
                }
                self.value.extend_from_slice(&bytes[..len]);
            }
            self.input.consume(len);
            if found.is_some() {
                return Ok(true);
            }
        }
        self.is_cut = true;
        Ok(false)
    }
}

fn buffered<'a>(input: &'a mut impl BufRead, is_cut: &mut bool) -> Option<&'a [u8]> {
    if *is_cut {
        return None;
    }
    input.fill_buf().inspect_err(|_| *is_cut = true).ok().filter(|bytes| !bytes.is_empty())
}

fn is_separator(byte: u8) -> bool {
    byte.is_ascii_whitespace() || matches!(byte, b',' | b':')
}

/// The search for a value's end, which may go on over many buffers.
#[derive(Default)]
struct ValueEnd {
    is_word: bool,
    has_begun: bool,
    depth: usize,
    /// A bit for each depth: whether an object is open there.
    objects: u128,
    after_colon: bool,
    in_string: bool,
    after_backslash: bool,
}

impl ValueEnd {
    fn find(&mut self, bytes: &[u8]) -> Result<Option<usize>, Limit> {
        if self.is_word {
            // A word takes its first byte whatever that is, so that a stray bracket is passed.
            let from = usize::from(!std::mem::replace(&mut self.has_begun, true));
            return Ok(
                (from..bytes.len()).find(|at| is_separator(bytes[*at]) || b"{}[]\"".contains(&bytes[*at]))
            );
        }
        let mut at = 0;
        while at < bytes.len() {
            if std::mem::take(&mut self.after_backslash) {
                at += 1;
                continue;
            }
            if self.in_string {
                let Some(offset) = memchr::memchr3(b'"', b'\\', b'\n', &bytes[at..]) else { break };
                at += offset;
            }
            match bytes[at] {
                b'"' => self.in_string = !self.in_string,
                b'\\' if self.in_string => self.after_backslash = true,
                // A quote was lost. To go on would read the rest of the file inside out.
                b'\n' if self.in_string => return Ok(Some(at + 1)),
                b'{' | b'[' if self.depth == MAX_DEPTH => return Err(Limit::Depth),
                // A brace was lost, and this is the next event.
                b'{' if self.depth > 0 && self.objects & 1 == 1 && !self.after_colon => return Ok(Some(at)),
                b'{' | b'[' => {
                    (self.depth, self.objects) =
                        (self.depth + 1, self.objects << 1 | u128::from(bytes[at] == b'{'))
                }
                b'}' | b']' => (self.depth, self.objects) = (self.depth - 1, self.objects >> 1),
                _ => {}
            }
            if !bytes[at].is_ascii_whitespace() {
                self.after_colon = bytes[at] == b':';
            }
            at += 1;
            if self.depth == 0 && !self.in_string {
                return Ok(Some(at));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn values_are_the_same_wherever_the_buffer_ends() {
        let expected = [r#"{"a":"}\"\\","b":[1,{}]}"#, "-1.5e3", r#""key""#, "[]", "}", "null"];
        let text = expected.join(",\r\n") + "\n";
        for buffer_len in 1..text.len() {
            let mut values = Values::new(BufReader::with_capacity(buffer_len, text.as_bytes()));
            for value in expected {
                assert_eq!(values.take().unwrap(), Some(value.as_bytes()));
            }
            assert_eq!((values.peek(), values.is_cut()), (None, false));
        }
    }
}
