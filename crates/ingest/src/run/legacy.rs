//! All that reads what lanescope no longer writes.
//!
//! A record variant that has been replaced keeps its number, but no longer decodes as a [`Record`].
//! This module knows the old fields of each such number, and turns them into today's record. So the
//! rest of the reader never sees an old variant, and a new run never comes this way.

use lanescope_format::block::Damaged;
use lanescope_format::record::{ParameterTask, Record, Scope, Text, TimeUnit};
use lanescope_format::run::note::{Fact, Note};
use lanescope_model::LossCode::{self, *};
use serde::Deserialize;

/// Decodes a record of any version of the format.
#[inline(always)]
pub fn decode_record(bytes: &[u8]) -> Result<Record<'_>, Damaged> {
    Record::decode(bytes)
        .or_else(|| upgrade_record(bytes))
        .ok_or(Damaged)
}

#[inline(never)]
fn upgrade_record(bytes: &[u8]) -> Option<Record<'_>> {
    // A variant's number is a varint, and all retired numbers fit its first byte.
    let (number, body) = bytes.split_first()?;
    Some(match number {
        3 => {
            let (reason, count) = fields(body)?;
            Record::Loss {
                code: loss_code(reason),
                reason,
                count,
            }
        }
        8 => {
            let (site, launch) = fields(body)?;
            Record::ApiEnter {
                site,
                launch,
                arguments: Text::default(),
            }
        }
        15 => {
            let (device, name) = fields(body)?;
            Record::DeviceName {
                device,
                label: Text::default(),
                name,
            }
        }
        16 => Record::DeviceOp {
            op: fields(body)?,
            unit: TimeUnit::Ticks,
        },
        26 => Record::DeviceOp {
            op: fields(body)?,
            unit: TimeUnit::Nanos,
        },
        28 => {
            let (name, value) = fields(body)?;
            Record::Parameter {
                name,
                value,
                task: None,
            }
        }
        49 => {
            let (serial, marker, tasks) = fields(body)?;
            Record::MarkerBegin {
                serial,
                scope: Scope::Task(tasks),
                marker,
            }
        }
        50 => {
            let (name, value, tasks, is_resumable) = fields(body)?;
            Record::Parameter {
                name,
                value,
                task: Some(ParameterTask {
                    tasks,
                    is_resumable,
                }),
            }
        }
        _ => return None,
    })
}

/// Decodes a note of any version of the format.
pub fn decode_note(file: &[u8]) -> Option<Note<'_>> {
    const LOSS_WITHOUT_CODE: u8 = 1;
    Note::decode(file).or_else(|| {
        let (host, pid, time, number, reason, fix) =
            fields::<(_, _, _, u8, _, _)>(Note::checked_body(file)?)?;
        let fact = Fact::Loss {
            code: loss_code(reason),
            reason,
            fix,
        };
        (number == LOSS_WITHOUT_CODE).then_some(Note {
            host,
            pid,
            time,
            fact,
        })
    })
}

/// Postcard lays out a variant's fields as it does a tuple's.
fn fields<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

/// The words that version 1 used for each kind of loss. The first match decides.
const WORDS: &[(&str, LossCode)] = &[
    ("was not traced", ProcessUntraced),
    ("before its exec", ProcessUntraced),
    ("the agent panicked", InternalError),
    ("the process's events were not recorded", EventsDropped),
    ("--throttle", Throttled),
    // Version 1 said these two of programs that never called the library or the function.
    ("libOpenCL does not load layers", ApiCallsMissing),
    ("looked up the extension", ApiCallsMissing),
    ("device work were", DeviceUnrecorded),
    ("device work was", DeviceUnrecorded),
    ("Level Zero calls were not recorded", DeviceUnrecorded),
    ("HIP was recorded only", DeviceUnrecorded),
    ("HIP's runtime", DeviceUnrecorded),
    ("were not timed", DeviceOpsMissing),
    ("device ops", DeviceOpsMissing),
    ("HIP ops", DeviceOpsMissing),
    ("CUPTI dropped", DeviceOpsMissing),
    ("CUPTI buffers", DeviceOpsMissing),
    ("records of rocprofiler-sdk", DeviceOpsMissing),
    ("rocprofiler-sdk dropped", DeviceOpsMissing),
    ("Python calls", PythonMissing),
    ("collectives", CollectivesMissing),
    ("NCCL", CollectivesMissing),
    ("MPI", CollectivesMissing),
    ("NVTX", MarkersMissing),
    ("ROCTx", MarkersMissing),
    ("metric", MetricsMissing),
    ("CUDA device", MetricsMissing),
    ("sampl", SamplesMissing),
    ("native", NativeMissing),
    ("not patched", NativeMissing),
    ("names", NamesMissing),
];

/// Version 1 gave a loss only a sentence, so its code is worked out from the words in that.
fn loss_code(Text(reason): Text) -> LossCode {
    let reason = String::from_utf8_lossy(reason);
    WORDS
        .iter()
        .find(|(words, _)| reason.contains(words))
        .map_or(Other, |(_, code)| *code)
}

#[cfg(test)]
mod tests {
    use lanescope_format::record::{Marker, Number, RunningTasks, TaskId, Value};

    use super::*;

    /// The runs in `tests/data/runs` have the other retired variants.
    #[test]
    fn retired_records_become_todays() {
        let tasks = RunningTasks {
            greenlet: TaskId(8),
            within: Text::default(),
        };
        let marker = Marker {
            name: "m".into(),
            ..Marker::default()
        };
        let parameter = |task| Record::Parameter {
            name: "p".into(),
            value: Value::Number(Number::Unsigned(5)),
            task,
        };
        for (bytes, record) in [
            (
                &b"\x03\x04NCCL\x02"[..],
                Record::Loss {
                    code: CollectivesMissing,
                    reason: "NCCL".into(),
                    count: 2,
                },
            ),
            (
                &[11, 7, 1, 1, b'm', 0, 0, 0, 0, 0],
                Record::MarkerBegin {
                    serial: 7,
                    scope: Scope::Process,
                    marker,
                },
            ),
            (&[28, 1, b'p', 0, 1, 5], parameter(None)),
            (
                &[49, 7, 1, b'm', 0, 0, 0, 0, 0, 8, 0],
                Record::MarkerBegin {
                    serial: 7,
                    scope: Scope::Task(tasks),
                    marker,
                },
            ),
            (
                &[50, 1, b'p', 0, 1, 5, 8, 0, 1],
                parameter(Some(ParameterTask {
                    tasks,
                    is_resumable: true,
                })),
            ),
        ] {
            assert_eq!(decode_record(bytes), Ok(record));
            assert_eq!(decode_record(&bytes[..bytes.len() - 1]), Err(Damaged));
        }
    }
}
