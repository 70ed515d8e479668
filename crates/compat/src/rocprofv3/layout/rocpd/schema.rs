//! The tables of rocpd's schema 3. AMD's merger unions them by position, so the columns' order
//! matters.

use std::fmt::Write;

/// Each table's name and columns. Every table also begins with `id` and, but for the first, `guid`.
/// A column is an integer unless it has a type after a colon; `!` means not null, and `>` leads to
/// the table whose `id` it holds.
#[rustfmt::skip]
const TABLES: [(&str, &str); 20] = [
    ("metadata", "tag:text! value:text!"),
    ("string", "string:unique!"),
    ("info_node", "hash! machine_id:unique! system_name:text hostname:text release:text version:text \
                   hardware_name:text domain_name:text"),
    ("info_process", "nid!>info_node ppid pid! init fini start end command:text environment:json! extdata:json!"),
    ("info_thread", "nid!>info_node ppid pid!>info_process tid! name:text start end extdata:json!"),
    ("info_agent", "nid!>info_node pid!>info_process type:text absolute_index logical_index type_index uuid \
                    name:text model_name:text vendor_name:text product_name:text user_name:text extdata:json!"),
    ("info_queue", "nid!>info_node pid!>info_process name:text extdata:json!"),
    ("info_stream", "nid!>info_node pid!>info_process name:text extdata:json!"),
    ("info_pmc", "nid!>info_node pid!>info_process agent_id>info_agent target_arch:text event_code instance_id \
                  name:text! symbol:text! description:text long_description:text component:text units:text \
                  value_type:text block:text expression:text is_constant is_derived extdata:json!"),
    ("info_code_object", "nid!>info_node pid!>info_process agent_id>info_agent uri:text load_base load_size \
                          load_delta storage_type:text extdata:json!"),
    ("info_kernel_symbol", "nid!>info_node pid!>info_process code_object_id!>info_code_object kernel_name:text \
                            display_name:text kernel_object kernarg_segment_size kernarg_segment_alignment \
                            group_segment_size private_segment_size sgpr_count arch_vgpr_count accum_vgpr_count \
                            extdata:json!"),
    ("track", "nid!>info_node pid>info_process tid>info_thread name_id>string extdata:json!"),
    ("event", "category_id>string stack_id parent_stack_id correlation_id call_stack:json! line_info:json! \
               extdata:json!"),
    ("arg", "event_id!>event position! type:text! name:text! value:text extdata:json!"),
    ("pmc_event", "event_id>event pmc_id!>info_pmc value:real extdata:json"),
    ("region", "nid!>info_node pid!>info_process tid!>info_thread start! end! name_id!>string event_id>event \
                extdata:json!"),
    ("sample", "track_id!>track timestamp! event_id>event extdata:json!"),
    ("kernel_dispatch", "nid!>info_node pid!>info_process tid>info_thread agent_id!>info_agent \
                         kernel_id!>info_kernel_symbol dispatch_id! queue_id!>info_queue stream_id!>info_stream \
                         start! end! private_segment_size group_segment_size workgroup_size_x! \
                         workgroup_size_y! workgroup_size_z! grid_size_x! grid_size_y! grid_size_z! \
                         region_name_id>string event_id>event extdata:json!"),
    ("memory_copy", "nid!>info_node pid!>info_process tid>info_thread start! end! name_id!>string \
                     dst_agent_id>info_agent dst_address src_agent_id>info_agent src_address size! \
                     queue_id>info_queue stream_id>info_stream region_name_id>string event_id>event extdata:json!"),
    ("memory_allocate", "nid!>info_node pid!>info_process tid>info_thread agent_id>info_agent type:text \
                         level:text start! end! address size! queue_id>info_queue stream_id>info_stream \
                         event_id>event extdata:json!"),
];

pub fn suffix(guid: &str) -> String {
    format!("_{}", guid.replace('-', "_"))
}

/// The SQL that makes the tables, with their names ending in the GUID, and all the views.
pub fn statements(guid: &str) -> String {
    let mut sql = String::new();
    let suffix = suffix(guid);
    for (table, columns) in TABLES {
        let _ = write!(
            sql,
            "CREATE TABLE rocpd_{table}{suffix} (id INTEGER PRIMARY KEY AUTOINCREMENT"
        );
        if table != "metadata" {
            let _ = write!(sql, ", guid TEXT NOT NULL DEFAULT '{guid}'");
        }
        sql.extend(
            columns
                .split_whitespace()
                .map(|column| format!(",\n  {}", definition(column, &suffix))),
        );
        let _ = writeln!(
            sql,
            ");\nCREATE VIEW rocpd_{table} AS SELECT * FROM rocpd_{table}{suffix};"
        );
    }
    // Our own table, for the rows that AMD's have no place for. Its `pid` is the id of a process's
    // row, as in theirs.
    let _ = writeln!(
        sql,
        "CREATE TABLE lanescope_rows{suffix} (id INTEGER PRIMARY KEY, pid INTEGER, record TEXT);"
    );
    sql + include_str!("views.sql")
}

fn definition(column: &str, suffix: &str) -> String {
    let (column, target) = column
        .split_once('>')
        .map_or((column, None), |(column, target)| (column, Some(target)));
    let not_null = if column.ends_with('!') {
        " NOT NULL"
    } else {
        ""
    };
    let (name, kind) = column
        .trim_end_matches('!')
        .split_once(':')
        .unwrap_or((column.trim_end_matches('!'), ""));
    let kind = match kind {
        "text" => "TEXT",
        "unique" => "TEXT UNIQUE",
        "real" => "REAL",
        "json" => "JSONB DEFAULT '{}'",
        _ => "INTEGER",
    };
    let reference = target
        .map(|table| format!(" REFERENCES rocpd_{table}{suffix} (id)"))
        .unwrap_or_default();
    format!("\"{name}\" {kind}{not_null}{reference}")
}
