//! Cuts a stream of JSON into values, for serde to parse one at a time. So one damaged event costs
//! only itself, a cut file gives what it holds, and the limits apply before anything is allocated.

mod mend;
mod scalar;

use std::io::BufRead;

use serde::de::DeserializeOwned;

pub use self::mend::mended;
pub use self::scalar::Scalar;

const MAX_DEPTH: usize = 128;
pub const MAX_VALUE_LEN: usize = 16 << 20;

/// A limit on input that a file has passed.
#[derive(Debug, thiserror::Error)]
pub enum Limit {
    #[error("it nests deeper than the limit of {MAX_DEPTH}")]
    Depth,
    #[error("an event is larger than the limit of {} MiB", MAX_VALUE_LEN >> 20)]
    Length,
}

/// A cursor in a JSON document. It takes commas and colons for white space, so a missing one does
/// no harm.
pub struct Values<R> {
    input: R,
    value: Vec<u8>,
    /// The length of the value that was last taken or skipped.
    value_len: u64,
    is_cut: bool,
}

impl<R: BufRead> Values<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            value: Vec::new(),
            value_len: 0,
            is_cut: false,
        }
    }

    /// Whether the input ended within a value, or could not be read to its end.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// Returns the next byte that is neither space nor separator.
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

    /// Returns the text of the next value, which need not be valid.
    pub fn take(&mut self) -> Result<Option<&[u8]>, Limit> {
        Ok(self.advance(true)?.then_some(&self.value))
    }

    /// Passes a value of any length.
    pub fn skip(&mut self) -> Result<(), Limit> {
        self.advance(false).map(drop)
    }

    /// Passes a value, and returns whether it held more than `""`, `[]` or `null` does.
    pub fn skip_content(&mut self) -> Result<bool, Limit> {
        self.skip().map(|()| self.value_len > "null".len() as u64)
    }

    /// Takes the next value, and returns it if it is a `T`.
    pub fn parse<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Limit> {
        let parse = |text| {
            serde_json::from_slice(text)
                .or_else(|_| serde_json::from_str(&mended(text)))
                .ok()
        };
        Ok(self.take()?.and_then(parse))
    }

    /// Goes through an object. `visit` must take or skip each member's value.
    pub fn members<E: From<Limit>>(
        &mut self,
        mut visit: impl FnMut(&str, &mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.within(*b"{}", |values| {
            values
                .parse::<String>()?
                .map_or(Ok(()), |key| visit(&key, values))
        })
    }

    /// Goes through an array. `visit` must take or skip each item.
    pub fn items<E: From<Limit>>(
        &mut self,
        visit: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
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

    /// Passes the next value, and with `keeps` copies it. Returns false if the input ends first.
    fn advance(&mut self, keeps: bool) -> Result<bool, Limit> {
        self.value.clear();
        self.value_len = 0;
        let Some(first) = self.peek() else {
            return Ok(false);
        };
        let mut end = ValueEnd {
            is_word: !matches!(first, b'{' | b'[' | b'"'),
            ..ValueEnd::default()
        };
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
            self.value_len += len as u64;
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
    input
        .fill_buf()
        .inspect_err(|_| *is_cut = true)
        .ok()
        .filter(|bytes| !bytes.is_empty())
}

fn is_separator(byte: u8) -> bool {
    byte.is_ascii_whitespace() || matches!(byte, b',' | b':')
}

/// The search for a value's end, which may go on over many buffers.
#[derive(Default)]
struct ValueEnd {
    /// Whether the value is a number or a word such as `null`, which has no closing bracket or
    /// quote.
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
    /// Takes the next buffer, and returns how many of its bytes belong to the value if that ends
    /// within it.
    fn find(&mut self, bytes: &[u8]) -> Result<Option<usize>, Limit> {
        if self.is_word {
            // A word takes its first byte whatever that is, so that a stray bracket is passed.
            let from = usize::from(!std::mem::replace(&mut self.has_begun, true));
            return Ok((from..bytes.len())
                .find(|at| is_separator(bytes[*at]) || b"{}[]\"".contains(&bytes[*at])));
        }
        let mut at = usize::from(std::mem::take(&mut self.after_backslash));
        while at < bytes.len() {
            if self.in_string {
                at += plain_text_len(&bytes[at..]);
                match bytes.get(at) {
                    None => break,
                    Some(b'"') => self.in_string = false,
                    Some(b'\\') => at += 1,
                    // A quote was lost. To go on would read the rest of the file inside out.
                    Some(_) => return Ok(Some(at + 1)),
                }
                at += 1;
                if self.depth == 0 && !self.in_string {
                    return Ok(Some(at));
                }
                continue;
            }
            let byte = bytes[at];
            match byte {
                b'"' => self.in_string = true,
                b'{' | b'[' if self.depth == MAX_DEPTH => return Err(Limit::Depth),
                // A brace was lost, and this is the next event.
                b'{' if self.depth > 0 && self.objects & 1 == 1 && !self.after_colon => {
                    return Ok(Some(at));
                }
                b'{' | b'[' => {
                    self.depth += 1;
                    self.objects = self.objects << 1 | u128::from(byte == b'{');
                }
                b'}' | b']' if self.depth == 1 => return Ok(Some(at + 1)),
                b'}' | b']' => {
                    self.depth -= 1;
                    self.objects >>= 1;
                }
                _ => {}
            }
            if byte > b' ' {
                self.after_colon = byte == b':';
            }
            at += 1;
        }
        // The buffer may end between a backslash and the byte that it escapes.
        self.after_backslash = at > bytes.len();
        Ok(None)
    }
}

/// How many bytes of a string come before its first quote, backslash or newline. Most strings are
/// keys of a few bytes, for which a plain loop is done before a vector search has started.
fn plain_text_len(bytes: &[u8]) -> usize {
    const SHORT_LEN: usize = 16;
    let (head, tail) = bytes.split_at(bytes.len().min(SHORT_LEN));
    let mut len = 0;
    while len < head.len() {
        if matches!(head[len], b'"' | b'\\' | b'\n') {
            return len;
        }
        len += 1;
    }
    len + memchr::memchr3(b'"', b'\\', b'\n', tail).unwrap_or(tail.len())
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn values_are_the_same_wherever_the_buffer_ends() {
        let expected = [
            r#"{"a":"}\"\\","b":[1,{}]}"#,
            "-1.5e3",
            r#""key""#,
            "[]",
            "}",
            "null",
        ];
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
