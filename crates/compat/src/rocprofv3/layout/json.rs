//! The results JSON. Each list of records is a scan of its own table.

use std::io::Write;

use anyhow::Result;
use lanescope_model::{Metric, Stats, carried};
use serde_json::{Value, json};

use super::counts::Count;
use super::names::Kernel;
use super::process::ProcessData;
use super::records::{Dispatch, Domain, KINDS, Record, Stamp, What, typed};
use super::{AgentIndex, Feed};

/// The lists of domains that are never recorded, but that readers look for.
const EMPTY_LISTS: [&str; 7] = [
    "hsa_api",
    "rccl_api",
    "scratch_memory",
    "rocdecode_api",
    "rocjpeg_api",
    "pc_sample_host_trap",
    "pc_sample_stochastic",
];

pub fn write(feed: Feed, out: &mut dyn Write) -> Result<()> {
    write!(out, r#"{{"rocprofiler-sdk-tool":["#)?;
    let mut separator = "";
    feed(&mut |data| {
        write!(out, "{}", std::mem::replace(&mut separator, ","))?;
        write_process(data, out)
    })?;
    Ok(writeln!(out, "]}}")?)
}

fn write_process(data: &ProcessData, out: &mut dyn Write) -> Result<()> {
    let process = data.process;
    let [start_ns, end_ns] = data.times_ns();
    let metadata = json!({
        "node": {
            "id": 0, "hash": 0, "machine_id": "", "system_name": "Linux", "hostname": process.host, "release": "",
            "version": "", "hardware_name": "", "domain_name": "",
        },
        "pid": process.pid, "init_time": start_ns, "fini_time": end_ns,
        "command": process.command.words(), "config": data.config,
    });
    write!(
        out,
        "\n{{\"metadata\":{metadata},\n\"{}\":[",
        carried::LABEL
    )?;
    let mut separator = "";
    data.each_carried(AgentIndex::Node, |json| {
        Ok(write!(
            out,
            "{}{json}",
            std::mem::replace(&mut separator, ",\n")
        )?)
    })?;
    write!(out, "],\n\"counters\":")?;
    write_values(data.counters().map(counter), out)?;
    write!(out, ",\"host_functions\":[],\"agents\":")?;
    write_values(data.agents.iter().map(|agent| agent.to_json()), out)?;
    write!(
        out,
        ",\"code_objects\":[{}],\n\"kernel_symbols\":",
        code_object(data)
    )?;
    write_values(kernel_symbols(data), out)?;
    write!(out, ",\"summary\":")?;
    write_summary(data, out)?;
    write_strings(data, out)?;
    write!(out, r#","callback_records":{{"counter_collection":"#)?;
    write_counts(data, out)?;
    write!(out, r#"}},"buffer_records":{{"#)?;
    for domain in Domain::ALL {
        write!(out, "\n\"{}\":", domain.words().list)?;
        write_records(data, domain, out, write_record)?;
        write!(out, ",")?;
    }
    Ok(write!(
        out,
        "{}}}}}",
        EMPTY_LISTS.map(|list| format!("\"{list}\":[]")).join(",")
    )?)
}

fn counter((id, metric, agent): (usize, &Metric, usize)) -> Value {
    json!({
        "agent_id": {"handle": agent}, "id": {"handle": id}, "is_constant": 0, "is_derived": 0, "name": metric.name,
        "description": "", "block": "", "expression": "", "dimensions": [], "instances": [],
    })
}

fn write_counts(data: &ProcessData, out: &mut dyn Write) -> Result<()> {
    write!(out, "[")?;
    let mut separator = "\n";
    let write_one = |record: &Record| {
        let (
            What::Kernel(dispatch),
            Stamp {
                tid,
                start_ns,
                end_ns,
                correlation,
            },
        ) = (record.what, record.stamp)
        else {
            return Ok(());
        };
        let values = data.names.counts.at(dispatch.counts)?.into_iter();
        let values: Vec<_> = values
            .map(|Count { id, value, .. }| json!({"counter_id": {"handle": id}, "value": value}))
            .collect();
        if !values.is_empty() {
            write!(
                out,
                r#"{}{{"thread_id":{tid},"records":{},"#,
                std::mem::replace(&mut separator, ",\n"),
                json!(values)
            )?;
            write!(
                out,
                r#""stream_id":{{"handle":{}}},"dispatch_data":{{"size":112,"#,
                dispatch.stream
            )?;
            write!(
                out,
                r#""correlation_id":{{"internal":{correlation},"external":{}}},"#,
                dispatch.region.unwrap_or(0)
            )?;
            write!(
                out,
                r#""start_timestamp":{start_ns},"end_timestamp":{end_ns}"#
            )?;
            write_dispatch_info(&dispatch, out)?;
            write!(out, "}}}}")?;
        }
        Ok(())
    };
    if data.counters().next().is_some() {
        data.each_record(&[Domain::Kernel], write_one)?;
    }
    Ok(write!(out, "]")?)
}

fn write_dispatch_info(dispatch: &Dispatch, out: &mut dyn Write) -> std::io::Result<()> {
    let [bx, by, bz] = dispatch.block;
    let [gx, gy, gz] = dispatch.grid;
    write!(
        out,
        r#","dispatch_info":{{"size":72,"kernel_id":{},"dispatch_id":{}"#,
        dispatch.kernel, dispatch.number
    )?;
    write!(
        out,
        r#","agent_id":{{"handle":{}}},"queue_id":{{"handle":{}}}"#,
        dispatch.agent, dispatch.stream
    )?;
    write!(
        out,
        r#","private_segment_size":0,"group_segment_size":{}"#,
        dispatch.shared_bytes
    )?;
    write!(
        out,
        r#","workgroup_size":{{"x":{bx},"y":{by},"z":{bz}}},"grid_size":{{"x":{gx},"y":{gy},"z":{gz}}}}}"#
    )
}

fn write_values(values: impl IntoIterator<Item = Value>, out: &mut dyn Write) -> Result<()> {
    write!(out, "[")?;
    for (index, value) in values.into_iter().enumerate() {
        writeln!(out, "{}{value}", if index > 0 { "," } else { "" })?;
    }
    Ok(write!(out, "]")?)
}

fn write_records(
    data: &ProcessData,
    domain: Domain,
    out: &mut dyn Write,
    write_one: fn(&Record, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    write!(out, "[")?;
    let mut separator = "\n";
    if data.domains().any(|present| present == domain) {
        data.each_record(&[domain], |record| {
            out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
            write_one(record, out)
        })?;
    }
    Ok(write!(out, "]")?)
}

fn write_strings(data: &ProcessData, out: &mut dyn Write) -> Result<()> {
    let functions: Vec<_> = data.names.functions.iter().map(|(_, name)| name).collect();
    // Operations count from 1.
    let functions: Vec<_> = std::iter::once("")
        .chain(functions.iter().map(|name| name.as_str()))
        .collect();
    let kind = |name: &str| {
        let domain = Domain::ALL
            .into_iter()
            .find(|domain| domain.kind_name() == name);
        let operations = domain.map(|domain| {
            if domain == Domain::HipApi {
                &functions[..]
            } else {
                domain.operations()
            }
        });
        json!({"kind": name, "operations": operations.unwrap_or_default()})
    };
    let reordered = [
        "CODE_OBJECT",
        "SCRATCH_MEMORY",
        "KERNEL_DISPATCH",
        "MEMORY_COPY",
    ];
    let callback_kinds = [&KINDS[..10], &reordered, &KINDS[14..21], &KINDS[32..]].concat();
    write!(out, r#","strings":{{"callback_records":"#)?;
    write_values(callback_kinds.into_iter().map(kind), out)?;
    write!(out, r#","buffer_records":"#)?;
    write_values(KINDS.map(kind), out)?;
    write!(out, r#","correlation_id":{{"external":"#)?;
    write_values(
        data.names
            .ranges
            .iter()
            .map(|(key, value)| json!({"key": key, "value": value})),
        out,
    )?;
    write!(
        out,
        r#"}},"counters":{{"dimension_ids":[]}},"pc_sample_instructions":[],"pc_sample_comments":[],"#
    )?;
    write!(
        out,
        r#""att_filenames":[],"code_object_snapshot_filenames":[],"marker_api":"#
    )?;
    write_records(data, Domain::Marker, out, |record, out| {
        Ok(write!(
            out,
            r#"{{"key":{},"value":{}}}"#,
            record.stamp.correlation,
            Value::from(record.name)
        )?)
    })?;
    Ok(write!(out, "}}")?)
}

fn write_summary(data: &ProcessData, out: &mut dyn Write) -> Result<()> {
    let fields = |stats: &Stats| {
        let count = stats.count();
        let [total_ns, min_ns, max_ns] = [stats.sum(), stats.min(), stats.max()];
        let [squares, mean, deviation, variance] = [
            stats.sum_of_squares(),
            stats.mean(),
            stats.std_dev(),
            stats.variance(),
        ]
        .map(Value::from);
        format!(
            r#""count":{count},"sum":{total_ns},"sqr":{squares},"min":{min_ns},"max":{max_ns},"mean":{mean},"stddev":{deviation},"variance":{variance}"#
        )
    };
    write!(out, "[")?;
    for (index, domain) in data.domains().enumerate() {
        let name = domain.words().domain;
        let total = fields(&data.statistics.total(domain));
        write!(
            out,
            r#"{}{{"domain":"{name}","stats":{{{total},"operations":["#,
            if index > 0 { "," } else { "" }
        )?;
        for (index, (name, stats)) in data.statistics.rows(domain).into_iter().enumerate() {
            let separator = if index > 0 { "," } else { "" };
            writeln!(
                out,
                r#"{separator}{{"key":{},"value":{{{}}}}}"#,
                Value::from(name),
                fields(&stats)
            )?;
        }
        write!(out, "]}}}}")?;
    }
    Ok(write!(out, "]")?)
}

/// Makes the one code object that all kernels are said to be in, since a trace does not say which
/// file a kernel came from.
pub fn code_object(data: &ProcessData) -> Value {
    json!({
        "size": 88, "code_object_id": 1, "agent_id": {"handle": data.agents.len().min(2) - 1}, "uri": "",
        "load_base": 0, "load_size": 0, "load_delta": 0, "storage_type": 2, "memory_base": 0, "memory_size": 0,
    })
}

/// Lists the kernels' symbols, each at the position of its id. Ids count from 1, so the first is
/// blank.
pub fn kernel_symbols(data: &ProcessData) -> impl Iterator<Item = Value> {
    let symbol = |id: usize, kernel: &Kernel| {
        json!({
            "size": 88, "kernel_id": id, "code_object_id": 1, "kernel_name": kernel.symbol,
            "kernel_object": 0, "kernarg_segment_size": 0, "kernarg_segment_alignment": 0,
            "group_segment_size": 0, "private_segment_size": 0, "sgpr_count": 0,
            "arch_vgpr_count": kernel.registers, "accum_vgpr_count": 0,
            "kernel_code_entry_byte_offset": 0, "kernel_address": {"handle": 0},
            "formatted_kernel_name": kernel.name(data.selection.kernel_names),
            "demangled_kernel_name": kernel.demangled, "truncated_kernel_name": kernel.truncated,
        })
    };
    std::iter::once(symbol(0, &Kernel::default())).chain(
        data.names
            .kernels
            .iter()
            .map(move |(id, kernel)| symbol(id, &kernel)),
    )
}

fn write_record(record: &Record, out: &mut dyn Write) -> Result<()> {
    let Stamp {
        tid,
        start_ns,
        end_ns,
        correlation,
    } = record.stamp;
    let operation = record.operation;
    let (size, external, ancestor) = match record.what {
        What::Kernel(dispatch) => (184, dispatch.region.unwrap_or(0), ""),
        What::Copy { .. } => (96, 0, ""),
        What::Call => (176, 0, r#","ancestor":0"#),
        What::Marker => (64, 0, r#","ancestor":0"#),
        What::Allocation { .. } => (88, 0, r#","ancestor":0"#),
    };
    write!(
        out,
        r#"{{"size":{size},"kind":{},"operation":{operation},"thread_id":{tid},"#,
        record.domain().words().kind
    )?;
    write!(
        out,
        r#""correlation_id":{{"internal":{correlation},"external":{external}{ancestor}}},"#
    )?;
    write!(
        out,
        r#""start_timestamp":{start_ns},"end_timestamp":{end_ns}"#
    )?;
    let arguments = || -> serde_json::Value {
        typed(record.arguments.as_ref())
            .map(|(kind, name, value)| json!({"type": kind, "name": name, "value": value}))
            .collect()
    };
    let handle = |out: &mut dyn Write, key: &str, handle: u64| {
        write!(out, r#","{key}":{{"handle":{handle}}}"#)
    };
    match record.what {
        What::Marker if record.arguments.is_none() => {}
        What::Marker => write!(out, r#","args":{}"#, arguments())?,
        What::Call => write!(
            out,
            r#","args":{},"retval":"","stream_id":{{"handle":0}}"#,
            arguments()
        )?,
        What::Kernel(dispatch) => {
            handle(out, "stream_id", dispatch.stream)?;
            write_dispatch_info(&dispatch, out)?;
        }
        What::Copy {
            stream,
            source,
            destination,
            bytes,
        } => {
            handle(out, "dst_agent_id", destination as u64)?;
            handle(out, "src_agent_id", source as u64)?;
            handle(out, "stream_id", stream)?;
            write!(out, r#","bytes":{bytes}"#)?;
        }
        What::Allocation {
            agent,
            address,
            bytes,
        } => {
            handle(out, "agent_id", agent.unwrap_or(0) as u64)?;
            handle(out, "stream_id", 0)?;
            write!(
                out,
                r#","address":"{address:#018x}","allocation_size":{bytes}"#
            )?;
        }
    }
    Ok(write!(out, "}}")?)
}
