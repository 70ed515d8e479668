//! What is kept of an event only for when it is selected.

use lanescope_model::table::Arguments;
use lanescope_model::{Batch, DeviceOp, KernelShape, Span, arguments};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Detail {
    pub correlation: Option<u64>,
    /// An op's: the thread, and when its call began.
    pub launch: Option<(u32, i64)>,
    pub unfinished: bool,
    bytes: Option<u64>,
    shape: Option<KernelShape>,
    simd_width: Option<u32>,
    graph_node: Option<u64>,
    /// A call's, in binary, since most are never looked at.
    recorded: Vec<u8>,
    /// The others, as JSON.
    described: String,
}

impl Detail {
    #[inline]
    pub fn is_in(span: &Span) -> bool {
        span.unfinished || span.arguments.is_some() || span.detail != lanescope_model::Detail::None
    }

    pub fn of_span(batch: &Batch, span: &Span) -> Self {
        let recorded = span
            .arguments
            .and_then(|number| batch.arguments.get(number.get() as usize - 1));
        let described = lanescope_model::table::span_arguments(
            batch,
            &Span {
                arguments: None,
                ..*span
            },
        );
        Self {
            correlation: span.correlation(),
            unfinished: span.unfinished,
            recorded: recorded.cloned().unwrap_or_default(),
            described: described
                .map(|it| Value::Object(it).to_string())
                .unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn of_op(op: &DeviceOp, relative: impl Fn(i64) -> i64) -> Self {
        Self {
            correlation: op.correlation,
            launch: op
                .launch
                .map(|launch| (launch.tid, relative(launch.time_ns))),
            bytes: op.bytes,
            shape: op.shape,
            simd_width: op.simd_width(),
            graph_node: op.graph_node,
            ..Self::default()
        }
    }

    /// Each as a name and a text, since JavaScript would round a large integer.
    pub fn arguments(&self) -> Vec<(String, String)> {
        let shape = self.shape.unwrap_or_default();
        let size = |[x, y, z]: [u32; 3]| (x > 0).then(|| format!("{x} × {y} × {z}"));
        let number = |number: Option<u64>| number.map(|number| number.to_string());
        let amount = |amount: u32| (amount > 0).then(|| amount.to_string());
        let own = [
            ("grid", size(shape.grid)),
            ("block", size(shape.block)),
            ("registers", amount(shape.registers)),
            ("shared bytes", amount(shape.shared_bytes)),
            ("SIMD width", self.simd_width.and_then(amount)),
            ("bytes", number(self.bytes)),
            ("graph node", number(self.graph_node)),
            ("correlation", number(self.correlation)),
        ];
        let described: Arguments = serde_json::from_str(&self.described).unwrap_or_default();
        let given = arguments::to_json(&self.recorded)
            .into_iter()
            .chain(described);
        given
            .map(|(name, value)| {
                (
                    name,
                    if let Value::String(text) = value {
                        text
                    } else {
                        value.to_string()
                    },
                )
            })
            .chain(
                own.into_iter()
                    .filter_map(|(name, value)| Some((name.into(), value?))),
            )
            .collect()
    }
}
