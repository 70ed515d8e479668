//! The columns of `samples`. Samples share their stacks, in the file as in memory.

use std::io;
use std::sync::Arc;

use lanescope_model::{Sample, SiteRef};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{ColumnReader, DeltaWriter, Dictionary, Packer, StoredRow, Unpacker};
use crate::filter::KeyBounds;

/// What a sample has in common with many others.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Shape {
    tid: u32,
    /// The code of its stack.
    stack: usize,
    on_cpu: bool,
    location: SiteRef,
    user_location: SiteRef,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Stack {
    text: Arc<str>,
    functions: Arc<[SiteRef]>,
}

impl StoredRow for Sample {
    fn pack(samples: &[Self], packer: &mut Packer) -> io::Result<()> {
        let mut stacks = Dictionary::default();
        let mut stacks_by_address = FxHashMap::default();
        let mut shapes = Dictionary::default();
        let mut codes = Vec::new();
        let mut times = DeltaWriter::default();
        let mut weights = DeltaWriter::default();
        for sample in samples {
            let address = (Arc::as_ptr(&sample.stack), Arc::as_ptr(&sample.functions));
            let stack = *stacks_by_address.entry(address).or_insert_with(|| {
                stacks.code(Stack {
                    text: sample.stack.clone(),
                    functions: sample.functions.clone(),
                })
            });
            let Sample {
                tid,
                on_cpu,
                location,
                user_location,
                ..
            } = *sample;
            codes.push(shapes.code(Shape {
                tid,
                stack,
                on_cpu,
                location,
                user_location,
            }) as u64);
            times.push(sample.time_ns);
            weights.push(sample.weight_ns);
        }
        packer.value(&(stacks.values, shapes.values))?;
        [codes, times.residuals, weights.residuals]
            .iter()
            .try_for_each(|column| packer.integers(column))
    }

    fn unpack(unpacker: &mut Unpacker, _count: usize) -> io::Result<Vec<Self>> {
        let (stacks, shapes): (Vec<Stack>, Vec<Shape>) = unpacker.value()?;
        let codes = unpacker.integers()?;
        let mut times = ColumnReader::new(unpacker)?;
        let mut weights = ColumnReader::new(unpacker)?;
        let sample_of = |code: &u64| {
            let Shape {
                tid,
                stack,
                on_cpu,
                location,
                user_location,
            } = shapes[*code as usize];
            let Stack { text, functions } = stacks[stack].clone();
            Sample {
                tid,
                time_ns: times.delta(),
                stack: text,
                functions,
                weight_ns: weights.delta(),
                on_cpu,
                location,
                user_location,
            }
        };
        Ok(codes.iter().map(sample_of).collect())
    }

    fn keys(&self) -> KeyBounds {
        // A window must find a sample that was taken after it, and stands for time within it.
        let weight = KeyBounds::interval(self.time_ns.saturating_sub(self.weight_ns), self.time_ns);
        KeyBounds::moment(self.time_ns)
            .union(weight)
            .on_thread(self.tid)
    }

    fn map_sites(samples: &mut [Self], map: &mut impl FnMut(SiteRef) -> SiteRef) {
        let mut mapped = FxHashMap::default();
        for sample in samples {
            sample.location = map(sample.location);
            sample.user_location = map(sample.user_location);
            // The entry keeps the old list alive, so that no other can get its address.
            let (_, functions): &(_, Arc<[SiteRef]>) = mapped
                .entry(Arc::as_ptr(&sample.functions))
                .or_insert_with(|| {
                    (
                        sample.functions.clone(),
                        sample.functions.iter().copied().map(&mut *map).collect(),
                    )
                });
            sample.functions = functions.clone();
        }
    }
}
