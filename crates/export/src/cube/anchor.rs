//! `anchor.xml`: the metrics, the regions, the call tree and the system tree. Cube's own parser is
//! no general one, so this keeps to the elements, the order and the escapes of Score-P's files.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::io::{self, Write};

use lanescope_model::{Site, text};
use lanescope_otf2::codes::{paradigm, role};

use super::Profile;
use super::metrics::METRICS;
use crate::profile::Label;

/// Text for an XML element or attribute.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        text::printable(self.0)
            .chars()
            .try_for_each(|character| match character {
                '&' => out.write_str("&amp;"),
                '<' => out.write_str("&lt;"),
                '>' => out.write_str("&gt;"),
                '"' => out.write_str("&quot;"),
                '\'' => out.write_str("&apos;"),
                // XML has no way to say these.
                '\u{fffe}' | '\u{ffff}' => character.escape_default().fmt(out),
                _ => character.fmt(out),
            })
    }
}

fn elements(out: &mut impl Write, elements: &[(&str, &str)]) -> io::Result<()> {
    elements
        .iter()
        .try_for_each(|(name, text)| writeln!(out, "<{name}>{}</{name}>", Escaped(text)))
}

pub fn write(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    writeln!(
        out,
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\n<cube version=\"4.4\">"
    )?;
    writeln!(
        out,
        "<attr key=\"Creator\" value=\"lanescope {}\"/>",
        env!("CARGO_PKG_VERSION")
    )?;
    if let Some(troubles) = &profile.troubles {
        writeln!(
            out,
            "<attr key=\"lanescope::troubles\" value=\"{}\"/>",
            Escaped(&troubles.to_string())
        )?;
    }
    writeln!(
        out,
        "<attr key=\"CUBE_CT_AGGR\" value=\"SUM\"/>\n<doc>\n<mirrors>\n</mirrors>\n</doc>\n<metrics>"
    )?;
    for (id, metric) in METRICS.iter().enumerate() {
        let kind = if metric.is_inclusive {
            "INCLUSIVE"
        } else {
            "EXCLUSIVE"
        };
        writeln!(out, "<metric id=\"{id}\" type=\"{kind}\">")?;
        elements(
            out,
            &[
                ("disp_name", metric.title),
                ("uniq_name", metric.name),
                ("dtype", metric.data_type),
            ],
        )?;
        elements(
            out,
            &[("uom", metric.unit), ("url", ""), ("descr", metric.title)],
        )?;
        writeln!(out, "</metric>")?;
    }
    writeln!(out, "</metrics>\n<program>")?;
    let settings = used_settings(profile);
    write_regions(profile, &settings, out)?;
    write_tree(profile, &settings, out)?;
    writeln!(out, "</program>\n<system>")?;
    write_system(profile, out)?;
    writeln!(out, "<topologies>\n</topologies>\n</system>\n</cube>")
}

/// Returns the numbers of the settings that have a node, in order.
fn used_settings(profile: &Profile) -> Vec<u32> {
    let labels = profile.tree.nodes.labels();
    let numbers = labels.filter_map(|label| {
        if let Label::Setting(number) = label {
            Some(number)
        } else {
            None
        }
    });
    BTreeSet::from_iter(numbers).into_iter().collect()
}

/// Regions are numbered in the order in which [`write_regions`] writes them.
fn region_id(settings: &[u32], label: Label) -> usize {
    match label {
        Label::Program => 0,
        Label::Collapse => 1,
        Label::Setting(number) => 2 + settings.partition_point(|earlier| *earlier < number),
        Label::Region(number) => 2 + settings.len() + number as usize,
    }
}

fn write_regions(profile: &Profile, settings: &[u32], out: &mut impl Write) -> io::Result<()> {
    let mut ids = 0..;
    let mut write = |site: &Site, symbol: &str, (paradigm, role)| {
        let file = Escaped(site.file.as_deref().unwrap_or_default());
        let line = site.line.map_or(-1, i64::from);
        writeln!(
            out,
            "<region id=\"{}\" mod=\"{file}\" begin=\"{line}\" end=\"-1\">",
            ids.next().unwrap_or(0)
        )?;
        elements(
            out,
            &[
                ("name", &site.name),
                ("mangled_name", symbol),
                ("paradigm", paradigm_name(paradigm)),
            ],
        )?;
        elements(
            out,
            &[("role", role_name(role)), ("url", ""), ("descr", "")],
        )?;
        writeln!(out, "</region>")
    };
    for name in [&profile.program, "COLLAPSE"] {
        write(
            &Site::named(name),
            name,
            (paradigm::MEASUREMENT_SYSTEM, role::ARTIFICIAL),
        )?;
    }
    for label in settings
        .iter()
        .map(|number| profile.sums.settings.label(*number))
    {
        write(
            &Site::named(&label),
            &label,
            (paradigm::USER, role::ARTIFICIAL),
        )?;
    }
    let mut regions = profile.sums.regions.iter();
    regions.try_for_each(|region| {
        write(
            &region.site,
            region.canonical_name(),
            region.paradigm_and_role(),
        )
    })
}

fn paradigm_name(paradigm: u8) -> &'static str {
    match paradigm {
        paradigm::USER => "user",
        paradigm::COMPILER => "compiler",
        paradigm::MPI => "mpi",
        paradigm::CUDA => "cuda",
        paradigm::HIP => "hip",
        paradigm::OPENCL => "opencl",
        paradigm::MEASUREMENT_SYSTEM => "measurement",
        _ => "unknown",
    }
}

fn role_name(role: u8) -> &'static str {
    match role {
        role::WRAPPER => "wrapper",
        role::BARRIER => "barrier",
        role::ONE_TO_ALL => "one2all",
        role::ALL_TO_ONE => "all2one",
        role::ALL_TO_ALL => "all2all",
        role::OTHER_COLLECTIVE => "other collective",
        role::POINT_TO_POINT => "point2point",
        role::FILE_IO => "file io",
        role::FILE_IO_METADATA => "file io metadata",
        role::DATA_TRANSFER => "data_transfer",
        role::ARTIFICIAL => "artificial",
        _ => "function",
    }
}

fn write_tree(profile: &Profile, settings: &[u32], out: &mut impl Write) -> io::Result<()> {
    let mut open = 0;
    for (id, (node, depth)) in profile.tree.nodes.depth_first().enumerate() {
        (depth..open).try_for_each(|_| writeln!(out, "</cnode>"))?;
        let region = region_id(settings, profile.tree.nodes.label(node));
        writeln!(out, "<cnode id=\"{id}\" calleeId=\"{region}\">")?;
        open = depth + 1;
    }
    (0..open).try_for_each(|_| writeln!(out, "</cnode>"))
}

fn write_system(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "<systemtreenode Id=\"0\">")?;
    elements(
        out,
        &[
            ("name", &format!("machine {}", profile.machine)),
            ("class", "machine"),
        ],
    )?;
    let mut group_ids = 0..;
    let mut location_ids = 0..;
    for (id, groups) in (1..).zip(profile.sums.groups.chunk_by(|a, b| a.host == b.host)) {
        writeln!(out, "<systemtreenode Id=\"{id}\">")?;
        elements(
            out,
            &[
                ("name", &format!("node {}", groups[0].host)),
                ("class", "node"),
            ],
        )?;
        for (group, id) in groups.iter().zip(&mut group_ids) {
            writeln!(out, "<locationgroup Id=\"{id}\">")?;
            let rank = group.rank.unwrap_or(id).to_string();
            elements(
                out,
                &[("name", &group.name), ("rank", &rank), ("type", "process")],
            )?;
            for ((rank, location), id) in group.locations.iter().enumerate().zip(&mut location_ids)
            {
                writeln!(out, "<location Id=\"{id}\">")?;
                let kind = if location.is_stream { "gpu" } else { "thread" };
                elements(
                    out,
                    &[
                        ("name", &location.name),
                        ("rank", &rank.to_string()),
                        ("type", kind),
                    ],
                )?;
                writeln!(out, "</location>")?;
            }
            writeln!(out, "</locationgroup>")?;
        }
        writeln!(out, "</systemtreenode>")?;
    }
    writeln!(out, "</systemtreenode>")
}
