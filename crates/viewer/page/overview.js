// The first tab: the answer. Each thing in it leads to its longest instance on the timeline.

import { backgroundOf, causeLabel, swatch } from "./colours.js";
import { box, element, faint, link } from "./dom.js";
import * as state from "./state.js";
import { table } from "./table.js";
import { OP_KINDS, lists } from "./tables.js";
import { alert, crash, doubts, lossText } from "./trust.js";
import { count, counted, duration, fullPlace, moment, share, shortPlace } from "./units.js";

const [MAX_CARDS, MAX_PLACES, MAX_ROWS, MAX_ALERTS] = [2, 3, 6, 4];
/** Causes and places under this share of their whole are not worth a line. */
const NEGLIGIBLE = 0.01;
/** A fault is heard of some time after its kernel began. */
const BEFORE_FAULT_NS = 100e6;
const UNSTEADY = ["start-up", "paused"];

/** @param {Child} title @param {Child[]} children */
const card = (title, ...children) =>
  element("section", { className: "card" }, element("h2", {}, title), children);

/** @param {Overview} overview @param {GoTo} goTo @returns {View} */
export function overviewView(overview, goTo) {
  const { summary, why, row_counts, explained } = overview;
  const all = lists(goTo, true);
  /** @param {string} name @param {Fields[]} rows */
  const top = (name, rows = summary[name]) => {
    const { title, columns } = all[name];
    const brief = columns.filter(
      (column) => !["Mean", "Longest", "Domain", "Off CPU", "Idle", "In imports"].includes(column.title),
    );
    const more =
      rows.length > MAX_ROWS &&
      link(`all ${count(row_counts[name] ?? rows.length)}`, () =>
        state.go({ tab: "tables", table: name, filter: null }),
      );
    return (
      rows.length > 0 && rows[0].total_ns !== 0 && card([title, more], table(brief, rows.slice(0, MAX_ROWS)))
    );
  };
  const facts = /** @type {const} */ ([
    [row_counts.processes, "process", "processes"],
    [summary.threads, "thread"],
    [summary.spans, "span"],
    [summary.device_ops, "device op"],
    [summary.samples, "sample"],
  ]).flatMap(([number, one, many]) => (number > 0 ? [counted(number, one, many)] : []));
  const cards = [
    ...why.devices.map((entry) => device(entry, goTo)),
    ...why.hosts.map((entry) => host(entry, goTo)),
  ];
  const rest = element(
    "summary",
    {},
    `${count(explained - MAX_CARDS)} more${explained > cards.length ? `, of which ${cards.length - MAX_CARDS} are here` : ""}`,
  );
  const cost = /** @type {Fields | null} */ (summary.cost);
  const command = summary.processes[0]?.command;
  const body = box(
    "overview",
    element("h1", { title: command ?? "" }, command || "Overview"),
    element(
      "p",
      { className: "faint" },
      [
        duration(summary.duration_ns),
        ...facts,
        cost && cost.total_ns > 0 && `recording added roughly ${duration(cost.total_ns)}`,
        row_counts.losses ? "" : "no losses",
      ]
        .filter(Boolean)
        .join(" · "),
    ),
    alerts(overview, goTo),
    straggler(overview, goTo),
    cards.slice(0, MAX_CARDS),
    cards.length > MAX_CARDS && element("details", {}, rest, cards.slice(MAX_CARDS)),
    box(
      "pairs",
      ["kernels", "functions", "sampled_functions", "lines", "markers", "api_calls"].map((name) => top(name)),
      top(
        "ranks",
        why.ranks.toSorted((a, b) => b.caused_wait_ns - a.caused_wait_ns),
      ),
    ),
  );
  return { element: box("view scrolls", body) };
}

/** @param {number[]} ranks */
const rankList = (ranks) =>
  `${ranks.length > 1 ? "ranks" : "rank"} ${ranks.slice(0, 8).join(", ")}${ranks.length > 8 ? ` and ${ranks.length - 8} more` : ""}`;

/** @param {Overview} overview @param {GoTo} goTo */
function alerts({ summary, why, losses, row_counts, undrawn, left_out, zero_ns, processes: drawn }, goTo) {
  /** A process that recorded nothing has no place to go to. @param {string} text @param {number} top @param {Interval} [range] */
  const about = (text, top, range) =>
    range || drawn.some((other) => other.process === top) ? link(text, () => goTo({ top, range })) : text;
  return [
    crash(/** @type {Failure[]} */ (summary.failures)),
    why.absences
      .slice(0, MAX_ALERTS)
      .map(({ ranks, waiting_ranks, waited_ns, processes, place, collective }) => {
        const text = `${rankList(waiting_ranks)} waited for ${duration(waited_ns)} in a collective that ${rankList(ranks)} did not reach.`;
        return alert(
          "Hang",
          about(text, processes[0], [
            collective.start_ns - zero_ns,
            collective.start_ns - zero_ns + waited_ns,
          ]),
          place && faint(` Rank ${ranks[0]} was in ${place.where} ${shortPlace(place)}`),
        );
      }),
    summary.device_faults.slice(0, MAX_ALERTS).map((fault) => {
      const text = `${fault.reason} on device ${fault.device} at ${moment(fault.time_ns - zero_ns, 1e6)}`;
      return alert(
        "Fault",
        about(text, fault.process, [fault.time_ns - zero_ns - BEFORE_FAULT_NS, fault.time_ns - zero_ns]),
        faint(` ${fault.kernel ?? ""} ${shortPlace(fault)}`),
      );
    }),
    losses.slice(0, MAX_ALERTS).map((loss) => {
      const text = [about(lossText(loss), loss.process ?? -1), loss.fix && faint(` Fix: ${loss.fix}`)];
      return loss.severity === "info"
        ? element("p", { className: "faint" }, "Note: ", text)
        : alert("Loss", text);
    }),
    row_counts.losses > Math.min(losses.length, MAX_ALERTS) &&
      alert(
        "Loss",
        link(`See all ${count(row_counts.losses)}`, () =>
          state.go({ tab: "tables", table: "losses", filter: null }),
        ),
      ),
    undrawn > 0 &&
      alert(
        "Not drawn",
        `${counted(undrawn, "event")} passed a limit of the timeline, or had no finite value. The tables and SQL have them.`,
      ),
    left_out &&
      left_out.lanes + left_out.levels > 0 &&
      element(
        "p",
        { className: "faint" },
        `This report's timeline leaves out ${[left_out.lanes && counted(left_out.lanes, "lane"), left_out.levels && counted(left_out.levels, "deeper level")].filter(Boolean).join(" and ")}. \`lanescope view\` has them all.`,
      ),
    why.notes.map((note) => element("p", { className: "faint" }, `Note: ${note}.`)),
  ];
}

/** @param {Overview} overview @param {GoTo} goTo */
function straggler({ why }, goTo) {
  if (!why.straggler) return null;
  const { rank, late_ns, doing } = why.straggler;
  const process = why.ranks.find((entry) => entry.rank === rank)?.process;
  const rows = doing.slice(0, MAX_PLACES).map((place) => {
    const filter =
      place.activity === "device work"
        ? { kinds: OP_KINDS, text: place.where }
        : { cause: place.activity, ...placeFilter(place) };
    const go = () => goTo({ process, ...filter });
    return causeRow(
      share(place.time_ns, late_ns),
      duration(place.time_ns),
      link([swatch(causeLabel(place.activity)), place.activity], go),
      placeLink(place, go),
    );
  });
  return card(
    `Rank ${rank} kept the others waiting for ${duration(late_ns)}`,
    doubts(why.rank_doubts),
    box("causes", rows),
  );
}

/** The user's line is one place, under whichever name. @param {Fields} place */
const placeFilter = ({ where, file, line }) => (file ? { file, line } : { name: where });

/** @param {Fields} place @param {() => void} go */
const placeLink = (place, go) =>
  link([place.where, " ", faint(shortPlace(place))], go, `${place.where} ${fullPlace(place)}`);

/** @param {string} part @param {string} time @param {Child} cause @param {Child[]} places */
const causeRow = (part, time, cause, ...places) => [
  element("b", { className: "number" }, part),
  box("number", time),
  box("", cause),
  box("places", places),
];

/** @param {DeviceIdle} idle @param {GoTo} goTo */
function device(
  { device, rank, name, process, steady_span_ns, steady_idle_ns, steps, well_fed, causes, doubts: losses },
  goTo,
) {
  const [busy, where] = [steady_span_ns - steady_idle_ns, { process, device }];
  const within = `of ${duration(steady_span_ns)}${steps === null ? "" : ` in ${counted(steps, "step")}`}`;
  const title = [
    element(
      "span",
      {},
      `Device ${device}${rank === null ? "" : ` of rank ${rank}`} was busy for `,
      element("b", {}, share(busy, steady_span_ns)),
      ` ${within}`,
    ),
    well_fed && element("span", { className: "tag" }, "well fed"),
    faint(name),
  ];
  const busyPart = part("busy", busy, steady_span_ns, () => goTo({ ...where, kinds: OP_KINDS }));
  const steady = causes.filter(({ cause }) => !UNSTEADY.includes(cause));
  return card(
    title,
    doubts(losses),
    bar(steady, steady_span_ns, where, goTo, busyPart),
    steady_idle_ns > 0 && element("h3", {}, `Why it was idle for ${duration(steady_idle_ns)}`),
    causeList(causes, steady, steady_idle_ns, !well_fed, where, goTo),
  );
}

/** @param {HostTime} time @param {GoTo} goTo */
function host({ process, rank, command, span_ns, causes, doubts: losses }, goTo) {
  const title = element(
    "span",
    { title: command },
    `Where the ${duration(span_ns)} of ${rank === null ? command : `rank ${rank}`} went`,
  );
  return card(
    [title, faint("no device work")],
    doubts(losses),
    bar(causes, span_ns, { process }, goTo),
    causeList(causes, causes, span_ns, true, { process }, goTo),
  );
}

/** @param {string} name @param {number} time @param {number} whole @param {() => void} onclick */
function part(name, time, whole, onclick) {
  const [title, isBusy] = [`${name} ${share(time, whole)}`, name === "busy"];
  const style = {
    width: `${(100 * time) / whole}%`,
    background: isBusy ? "" : backgroundOf(causeLabel(name)),
  };
  const className = isBusy ? "busy" : name === "garbage collection" ? "deep" : "";
  return element(
    "button",
    { className, title, ariaLabel: title, tabIndex: isBusy ? 0 : -1, style, onclick },
    time > whole / (isBusy ? 16 : 9) && title,
  );
}

/** @param {CauseTime[]} causes @param {number} whole @param {Filter} where @param {GoTo} goTo @param {Child} [first] */
const bar = (causes, whole, where, goTo, first) =>
  box(
    "bar",
    first,
    causes.map(({ cause, idle_ns }) => part(cause, idle_ns, whole, () => goTo({ ...where, cause }))),
  );

/** @param {CauseTime[]} causes @param {CauseTime[]} counting Those that make up the whole. @param {number} whole @param {boolean} advises @param {Filter} where @param {GoTo} goTo */
function causeList(causes, counting, whole, advises, where, goTo) {
  const shown = [
    ...counting.filter((entry) => entry.idle_ns >= NEGLIGIBLE * whole),
    ...causes.filter((entry) => !counting.includes(entry)),
  ];
  const rows = shown.map((entry, rank) => {
    const { cause, idle_ns, advice } = entry;
    const places = entry.places
      .slice(0, counting.includes(entry) ? MAX_PLACES : 1)
      .filter((place, index) => !index || place.idle_ns >= 5 * NEGLIGIBLE * idle_ns);
    return causeRow(
      counting.includes(entry) ? share(idle_ns, whole) : "",
      duration(idle_ns),
      link([swatch(causeLabel(cause)), cause], () => goTo({ ...where, cause })),
      places.map((place) =>
        box(
          "",
          placeLink(place, () => goTo({ ...where, cause, ...placeFilter(place) })),
          places.length > 1 && faint(` ${duration(place.idle_ns)}`),
        ),
      ),
      advises && rank < MAX_PLACES && counting.includes(entry) && box("advice", advice),
    );
  });
  return box("causes", rows);
}
