//! Compresses a sequence of values and columns of integers. They are read back in the same order.

use std::cell::RefCell;
use std::io;

use lanescope_model::SiteRef;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::CParameter;

/// A column is widened by a byte once more than one value in this many needs it.
const VALUES_PER_OUTLIER: usize = 128;
/// Outliers are looked for in groups of this many values, most of which have none.
const GROUP: usize = 16;

thread_local! {
    // A context takes longer to make than a small column takes to compress.
    static COMPRESSOR: RefCell<Compressor<'static>> =
        RefCell::new(compressor().expect("zstd has these settings"));
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Returns how many bytes nearly all values fit in. A sample of a long column tells well enough.
fn usual_width(values: &[u64]) -> u32 {
    let sample = || values.iter().step_by(1 + values.len() / 2000);
    let allowed = sample().len() / VALUES_PER_OUTLIER;
    let is_enough =
        |width: &u32| sample().filter(|value| **value >> (8 * width) != 0).count() <= allowed;
    (0..8).find(is_enough).unwrap_or(8)
}

fn compressor() -> io::Result<Compressor<'static>> {
    let mut compressor = Compressor::new(1)?;
    // Short matches in the noise of times cost more to find than they save.
    compressor.set_parameter(CParameter::MinMatch(7))?;
    Ok(compressor)
}

fn invalid(cause: postcard::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

#[derive(Default)]
pub struct Packer {
    bytes: Vec<u8>,
    /// The sites of the names by which a filter can find the rows, if their table has such.
    pub names: Vec<SiteRef>,
}

impl Packer {
    pub fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        let frame = COMPRESSOR.with_borrow_mut(|compressor| compressor.compress(bytes))?;
        postcard::to_io(&(bytes.len(), frame.len()), &mut self.bytes).map_err(invalid)?;
        self.bytes.extend_from_slice(&frame);
        Ok(())
    }

    pub fn value(&mut self, value: &(impl Serialize + ?Sized)) -> io::Result<()> {
        let bytes = postcard::serialize_with_flavor(value, lanescope_spill::Bytes(Vec::new()));
        self.bytes(&bytes.map_err(invalid)?)
    }

    /// Compresses the lowest byte of all values, then the second, and so on, since each of these
    /// planes has a distribution of its own. The few values that need more bytes are listed apart.
    pub fn integers(&mut self, values: &[u64]) -> io::Result<()> {
        let width = usual_width(values);
        let mask = u64::MAX.checked_shl(8 * width).unwrap_or(0);
        let mut outliers = Vec::new();
        for (group, first) in values.chunks(GROUP).zip((0_usize..).step_by(GROUP)) {
            if group.iter().fold(0, |bits, value| bits | value) & mask != 0 {
                outliers.extend((first..).zip(group).filter(|(_, value)| *value & mask != 0));
            }
        }
        postcard::to_io(&(values.len(), width, outliers), &mut self.bytes).map_err(invalid)?;
        (0..width).try_for_each(|plane| {
            self.bytes(
                &values
                    .iter()
                    .map(|value| (value >> (8 * plane)) as u8)
                    .collect::<Vec<_>>(),
            )
        })
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

/// Reads what a [`Packer`] wrote. The bytes must have passed their checksum, since the lengths in
/// them are trusted.
pub struct Unpacker<'a>(pub &'a [u8]);

impl Unpacker<'_> {
    fn uncompressed<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let (value, rest) = postcard::take_from_bytes(self.0).map_err(invalid)?;
        self.0 = rest;
        Ok(value)
    }

    pub fn bytes(&mut self) -> io::Result<Vec<u8>> {
        let (len, frame_len): (usize, usize) = self.uncompressed()?;
        let frame = self
            .0
            .split_off(..frame_len)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress(frame, len))
    }

    pub fn value<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        postcard::from_bytes(&self.bytes()?).map_err(invalid)
    }

    pub fn integers(&mut self) -> io::Result<Vec<u64>> {
        let (len, width, outliers): (usize, u32, Vec<(usize, u64)>) = self.uncompressed()?;
        let mut values: Vec<u64> = match width {
            0 => vec![0; len],
            _ => self.bytes()?.into_iter().map(u64::from).collect(),
        };
        for plane in 1..width {
            for (value, byte) in values.iter_mut().zip(self.bytes()?) {
                *value |= u64::from(byte) << (8 * plane);
            }
        }
        outliers
            .into_iter()
            .for_each(|(index, value)| values[index] = value);
        Ok(values)
    }
}
