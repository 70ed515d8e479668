//! The CSV files. All text is quoted, and numbers are bare.

use std::fmt::{self, Display};
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use lanescope_export::destination;
use lanescope_model::Stats;
use serde_json::Value;

use super::agents::COLUMNS;
use super::counts::Count;
use super::process::ProcessData;
use super::records::{Domain, Record, Stamp, What};
use super::stats::{self, scientific};

/// Tells an export's files from rocprofv3's own, which a later export must not replace.
pub const EXPORT_PREFIX: &str = "pid";

/// Holds the rows that AMD's files have no column for, such as losses.
const NOTES_FILE: &str = "lanescope_notes.csv";

pub fn is_file_name(name: &str) -> bool {
    let is_table = [
        "_agent_info.csv",
        "_trace.csv",
        "_counter_collection.csv",
        "_stats.csv",
        NOTES_FILE,
    ]
    .iter()
    .any(|end| name.ends_with(end));
    is_table && name.starts_with(EXPORT_PREFIX)
}

struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let guard = if lanescope_model::text::is_formula(self.0) {
            "'"
        } else {
            ""
        };
        match self.0.contains('"') {
            true => write!(formatter, "\"{guard}{}\"", self.0.replace('"', "\"\"")),
            false => write!(formatter, "\"{guard}{}\"", self.0),
        }
    }
}

/// Which files are written beside those of the records.
#[derive(Clone, Copy)]
pub struct Extras {
    pub stats: bool,
    /// Whether to write the file of notes, if there is anything to note.
    pub notes: bool,
}

/// Writes one process's files, and returns their paths. `path_of` makes a path from the end of a
/// file's name.
pub fn write(
    data: &ProcessData,
    extras: Extras,
    path_of: impl Fn(&str) -> PathBuf,
) -> Result<Vec<PathBuf>> {
    // An earlier run's files are removed, or they would pass for this one's.
    let stems = Domain::ALL
        .map(|domain| domain.words().stem)
        .into_iter()
        .chain(["domain"]);
    for name in stems.flat_map(|stem| ["trace", "stats"].map(|end| format!("{stem}_{end}.csv"))) {
        let _ = std::fs::remove_file(path_of(&name));
    }
    for name in ["counter_collection.csv", NOTES_FILE] {
        let _ = std::fs::remove_file(path_of(name));
    }
    let mut paths = Vec::new();
    let mut file = |stem: &str, columns: &str, rows: &dyn Fn(&mut dyn Write) -> Result<()>| {
        destination::file(paths.push_mut(path_of(&format!("{stem}.csv"))), |out| {
            writeln!(
                out,
                "\"{}\"",
                columns.split_whitespace().collect::<Vec<_>>().join("\",\"")
            )?;
            rows(out)
        })
    };
    file("agent_info", &COLUMNS.join(" "), &|out| {
        write_agents(data, out)
    })?;
    const STATS: &str = "Name Calls TotalDurationNs AverageNs Percentage MinNs MaxNs StdDev";
    for domain in data.domains() {
        let stem = domain.words().stem;
        file(&format!("{stem}_trace"), columns(domain), &|out| {
            data.each_record(&[domain], |record| Ok(write_record(data, record, out)?))
        })?;
        if extras.stats {
            file(&format!("{stem}_stats"), STATS, &|out| {
                write_stats(&data.statistics.rows(domain), out)
            })?;
        }
    }
    if data.counters().next().is_some() {
        file("counter_collection", COUNTS, &|out| {
            data.each_record(&[Domain::Kernel], |record| {
                Ok(write_counts(data, record, out)?)
            })
        })?;
    }
    let totals = stats::sorted(
        data.domains()
            .map(|domain| (domain.words().domain, data.statistics.total(domain))),
    );
    if extras.stats && !totals.is_empty() {
        file("domain_stats", STATS, &|out| write_stats(&totals, out))?;
    }
    if extras.notes && data.needs_notes() {
        file(
            NOTES_FILE.trim_end_matches(".csv"),
            "Process_Id Lanescope_Record",
            &|out| {
                let pid = data.process.pid;
                data.each_carried(data.selection.agent_index, |json| {
                    Ok(writeln!(out, "{pid},{}", Quoted(json))?)
                })
            },
        )?;
    }
    Ok(paths)
}

const COUNTS: &str = "Correlation_Id Dispatch_Id Agent_Id Queue_Id Process_Id Thread_Id Grid_Size Kernel_Id \
                      Kernel_Name Workgroup_Size LDS_Block_Size Scratch_Size VGPR_Count Accum_VGPR_Count SGPR_Count \
                      Counter_Name Counter_Value Start_Timestamp End_Timestamp";

fn write_counts(data: &ProcessData, record: &Record, out: &mut dyn Write) -> std::io::Result<()> {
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
    let (word, index) = data.agents[dispatch.agent].label(data.selection.agent_index);
    let [block, grid] = dispatch.sizes();
    for Count {
        name: counter,
        value,
        ..
    } in data.names.counts.at(dispatch.counts)?
    {
        let value = if value >= 1.0 {
            format!("{value:.6}")
        } else {
            scientific(value, 8)
        };
        write!(
            out,
            "{correlation},{},\"{word} {index}\",{},{},{tid},",
            dispatch.number, dispatch.stream, data.process.pid
        )?;
        write!(
            out,
            "{grid},{},{},{block},{},0,",
            dispatch.kernel,
            Quoted(record.name),
            dispatch.lds_block_size()
        )?;
        writeln!(
            out,
            "{},0,0,{},{value},{start_ns},{end_ns}",
            dispatch.registers,
            Quoted(counter)
        )?;
    }
    Ok(())
}

fn columns(domain: Domain) -> &'static str {
    match domain {
        Domain::HipApi | Domain::Marker => {
            "Domain Function Process_Id Thread_Id Correlation_Id Start_Timestamp End_Timestamp"
        }
        Domain::Kernel => {
            "Kind Agent_Id Queue_Id Stream_Id Thread_Id Dispatch_Id Kernel_Id Kernel_Name Correlation_Id \
             Start_Timestamp End_Timestamp LDS_Block_Size Scratch_Size VGPR_Count Accum_VGPR_Count SGPR_Count \
             Workgroup_Size_X Workgroup_Size_Y Workgroup_Size_Z Grid_Size_X Grid_Size_Y Grid_Size_Z"
        }
        Domain::Copy => {
            "Kind Direction Stream_Id Source_Agent_Id Destination_Agent_Id Correlation_Id Start_Timestamp \
             End_Timestamp"
        }
        Domain::Allocation => {
            "Kind Operation Agent_Id Allocation_Size Address Correlation_Id Start_Timestamp End_Timestamp"
        }
    }
}

fn write_record(data: &ProcessData, record: &Record, out: &mut dyn Write) -> std::io::Result<()> {
    let Stamp {
        tid,
        start_ns,
        end_ns,
        correlation,
    } = record.stamp;
    let kind = Quoted(record.domain().kind_name());
    let name = Quoted(record.name);
    let stamp = format_args!("{correlation},{start_ns},{end_ns}");
    let agent = |node: usize| {
        let (word, index) = data.agents[node].label(data.selection.agent_index);
        format!("\"{word} {index}\"")
    };
    match record.what {
        What::Call | What::Marker => {
            writeln!(out, "{kind},{name},{},{tid},{stamp}", data.process.pid)
        }
        What::Kernel(dispatch) => {
            let [bx, by, bz] = dispatch.block;
            let [gx, gy, gz] = dispatch.grid;
            let stream = dispatch.stream;
            write!(
                out,
                "{kind},{},{stream},{stream},{tid},{},{},{name},",
                agent(dispatch.agent),
                dispatch.number,
                dispatch.kernel
            )?;
            writeln!(
                out,
                "{stamp},{},0,{},0,0,{bx},{by},{bz},{gx},{gy},{gz}",
                dispatch.lds_block_size(),
                dispatch.registers
            )
        }
        What::Copy {
            stream,
            source,
            destination,
            ..
        } => {
            writeln!(
                out,
                "{kind},{name},{stream},{},{},{stamp}",
                agent(source),
                agent(destination)
            )
        }
        What::Allocation {
            agent: node,
            address,
            bytes,
        } => {
            writeln!(
                out,
                "{kind},{name},{},{bytes},\"{address:#018x}\",{stamp}",
                node.map_or("\"\"".into(), agent)
            )
        }
    }
}

fn write_agents(data: &ProcessData, out: &mut dyn Write) -> Result<()> {
    for agent in &data.agents {
        let field = |column| match agent.value(column) {
            Value::String(text) => Quoted(&text).to_string(),
            number => number.to_string(),
        };
        writeln!(out, "{}", COLUMNS.map(field).join(","))?;
    }
    Ok(())
}

fn write_stats(rows: &[(&str, Stats)], out: &mut dyn Write) -> Result<()> {
    let whole = stats::total(rows);
    let real = |value: f64| {
        if value > 0.01 {
            format!("{value:.6}")
        } else {
            scientific(value, 8)
        }
    };
    for (name, stats) in rows {
        let percent = match stats::percent(stats, &whole) {
            percent @ 1.0.. => format!("{percent:.2}"),
            percent if percent > 0.01 => format!("{percent:.4}"),
            percent => scientific(percent, 3),
        };
        let name = Quoted(name);
        let mean = real(stats.mean());
        let deviation = real(stats.std_dev());
        writeln!(
            out,
            "{name},{},{},{mean},{percent},{},{},{deviation}",
            stats.count(),
            stats.sum(),
            stats.min(),
            stats.max()
        )?;
    }
    Ok(())
}
