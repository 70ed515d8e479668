// The summary's lists, as tables, and the tab that has them all.

import { box, element, faint, fill, link } from "./dom.js";
import * as state from "./state.js";
import { countColumn, numberColumn, placeColumn, table, timeColumn } from "./table.js";
import { bytes, count, duration, fullPlace, reading, shortPlace } from "./units.js";

export const OP_KINDS = "kernel,copy,fill";
export const FUNCTION_KINDS = "python,native,operator";

/** @param {string} title @param {string} field @returns {Column<Fields>} */
const text = (title, field, isWide = false) => ({ title, isWide, value: (row) => row[field] });

/** @param {Column<Fields>} column */
const barred = (column) => ({ ...column, hasBar: true });

/** @param {GoTo} goTo @returns {Record<string, {title: string, columns: Column<Fields>[]}>} */
export function lists(goTo, isBrief = false) {
  /** @param {string} title @param {(row: Fields) => Filter} filter @returns {Column<Fields>} */
  const name = (title, filter) => ({
    ...text(title, "name", true),
    show: (row) => link((isBrief && row.short) || row.name, () => goTo({ name: row.name, ...filter(row) })),
  });
  const [total, calls] = [timeColumn("Total", "total_ns"), countColumn("Count", "count")];
  const spread = [
    numberColumn("Mean", (row) => row.total_ns / row.count, duration),
    timeColumn("Longest", "max_ns"),
  ];
  const timing = [barred(total), calls, ...spread];
  /** @param {string} title @param {string} field */
  const percent = (title, field) =>
    numberColumn(
      title,
      (row) => row[field],
      (value) => `${value.toFixed(0)}%`,
    );
  /** @param {string} title @param {string} field */
  const value = (title, field) =>
    numberColumn(
      title,
      (row) => row[field],
      (value) => reading(value, null),
    );
  /** @type {Column<Fields>} */
  const line = {
    title: "Line",
    isWide: true,
    value: fullPlace,
    show: (row) => link(shortPlace(row), () => goTo({ kinds: OP_KINDS, file: row.file, line: row.line })),
  };
  const kernel = name("Kernel", () => ({ kinds: "kernel" }));
  return {
    kernels: { title: "Kernels", columns: [kernel, ...timing] },
    functions: {
      title: "Functions",
      columns: [
        name("Function", ({ kind, file }) => ({ kinds: kind, file })),
        placeColumn,
        barred(numberColumn("Self", (row) => row.self_ns - row.self_idle_ns - row.self_import_ns, duration)),
        timeColumn("Idle", "self_idle_ns"),
        timeColumn("In imports", "self_import_ns"),
        total,
        calls,
        ...spread,
      ],
    },
    lines: { title: "Device time by line", columns: [line, ...timing] },
    api_calls: { title: "API calls", columns: [name("Call", () => ({ kinds: "api" })), ...timing] },
    markers: {
      title: "Markers",
      columns: [name("Marker", () => ({ kinds: "marker" })), text("Domain", "domain"), ...timing],
    },
    copies: {
      title: "Copies",
      columns: [
        name("Copy", ({ kind }) => ({ kinds: kind })),
        numberColumn("Size", (row) => row.bytes, bytes),
        numberColumn(
          "Rate",
          (row) => (row.total_ns > 0 ? (row.bytes * 1e9) / row.total_ns : 0),
          (rate) => `${bytes(rate)}/s`,
        ),
        ...timing,
      ],
    },
    files: {
      title: "Files",
      columns: [
        text("File", "path", true),
        barred(total),
        calls,
        numberColumn("Read", (row) => row.read_bytes, bytes),
        numberColumn("Written", (row) => row.written_bytes, bytes),
      ],
    },
    sampled_functions: {
      title: "Sampled functions",
      columns: [
        name("Function", ({ file }) => ({ kinds: "sample", file })),
        placeColumn,
        barred(timeColumn("Self", "self_cpu_ns")),
        timeColumn("On CPU", "cpu_ns"),
        timeColumn("Off CPU", "off_cpu_ns"),
      ],
    },
    kernel_metrics: {
      title: "Kernel limits",
      columns: [
        kernel,
        text("Limit", "limit"),
        percent("Bandwidth", "bandwidth_percent"),
        percent("Compute", "compute_percent"),
        percent("Occupancy", "occupancy_percent"),
      ],
    },
    counters: {
      title: "Counters",
      columns: [
        text("Counter", "name", true),
        text("Unit", "unit"),
        calls,
        value("Least", "min"),
        value("Greatest", "max"),
        value("Last", "last"),
      ],
    },
    ranks: {
      title: "Ranks",
      columns: [
        {
          ...countColumn("Rank", "rank"),
          show: (row) => link(`Rank ${row.rank}`, () => goTo({ top: row.process })),
        },
        countColumn("Collectives", "collectives"),
        countColumn("Arrived last", "arrived_last"),
        timeColumn("Waited", "wait_ns"),
        barred(timeColumn("Kept others waiting", "caused_wait_ns")),
        timeColumn("Transfer", "transfer_ns"),
      ],
    },
    processes: {
      title: "Processes",
      columns: [
        text("Command", "command", true),
        text("Host", "host"),
        text("Pid", "pid"),
        text("Rank", "rank"),
        numberColumn("Time", (row) => row.end_ns - row.start_ns, duration),
        text("Exit", "exit"),
      ],
    },
    losses: {
      title: "Losses",
      columns: [
        text("Reason", "reason", true),
        calls,
        text("Severity", "severity"),
        text("Code", "code"),
        text("Fix", "fix", true),
      ],
    },
  };
}

/** @param {Overview} overview @param {GoTo} goTo @returns {View} */
export function tablesView({ summary, why, row_counts }, goTo) {
  /** @param {string} name */
  const rowsOf = (name) => (name === "ranks" ? why.ranks : summary[name]);
  const present = Object.entries(lists(goTo)).filter(([name]) => rowsOf(name).length > 0);
  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const body = box("scrolls card");
  const buttons = present.map(([name, { title }]) => {
    const onclick = () => state.go({ table: name });
    return element(
      "button",
      { name, onclick },
      title,
      " ",
      faint(count(row_counts[name] ?? rowsOf(name).length)),
    );
  });
  const show = () => {
    const [name, { columns } = { columns: [] }] =
      present.find(([name]) => name === state.get("table")) ?? present[0] ?? [];
    if (!name) return fill(body, element("p", { className: "empty" }, "This trace holds no events."));
    for (const control of buttons) control.ariaPressed = String(control.name === name);
    const wanted = (filter.value = state.get("filter")).toLowerCase();
    const rows = rowsOf(name).filter(
      (row) =>
        columns.some(
          (entry) =>
            !entry.isNumber &&
            String(entry.value(row) ?? "")
              .toLowerCase()
              .includes(wanted),
        ) || !wanted,
    );
    const isCut = row_counts[name] > rowsOf(name).length;
    fill(
      body,
      table(columns, rows, rows.length, name),
      isCut &&
        box("more", faint(`Only the largest ${count(rowsOf(name).length)} are here. SQL has them all.`)),
    );
  };
  filter.oninput = () => {
    state.set({ filter: filter.value });
    show();
  };
  return { element: box("view padded", box("tools wraps", buttons, filter), body), show };
}
