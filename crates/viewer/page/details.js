// The panel for a selected item: what it is, its stack, and its source.

import { swatch } from "./colours.js";
import { box, element, faint, fill, latestOnly, link } from "./dom.js";
import { duration, fullPlace, moment, processName, reading, shortName, shortPlace } from "./units.js";

/** @param {string} title @param {Child[]} children */
const section = (title, ...children) =>
  element("section", { ariaLabel: title }, element("h3", {}, title), children);

/** @param {import("./timeline.js").Timeline} timeline @param {Selected} selected */
export function details(timeline, selected) {
  const { item, stack, ops, labels, launch_ns } = selected;
  const [label, lane, { source }] = [labels[item.label], timeline.lanes.lanes[item.lane], timeline];
  const [code, latest] = [section("Source"), latestOnly()];
  /** @param {number} id */
  const showCode = async (id) => {
    if (source.server && labels[id].file) fillCode(code, labels[id], await latest(source.server.source(id)));
  };
  /** @param {Item} other */
  const entry = (other) => {
    const its = labels[other.label];
    const go = () => timeline.select(source.pick(other.lane, other.level, other.start_ns, 0), "follow");
    const place = source.server
      ? link(faint(shortPlace(its)), () => showCode(other.label), fullPlace(its))
      : faint(shortPlace(its));
    return element(
      "li",
      { className: its.library ? "library" : "" },
      swatch(its),
      link(shortName(its), go, its.name),
      its.file && place,
    );
  };
  const owner = timeline.lanes.processes.size > 1 && timeline.lanes.processes.get(lane.process);
  const causes = [...source.overview.why.devices, ...source.overview.why.hosts].flatMap(
    (explained) => explained.causes,
  );
  /** @type {[string, Child][]} */
  const facts = [
    ["value", selected.reading !== null && reading(selected.reading, lane.unit)],
    [
      "duration",
      duration(item.end_ns - item.start_ns) + (selected.unfinished ? ", and it had not ended" : ""),
    ],
    ["start", moment(item.start_ns)],
    ["lane", `${owner ? `${processName(owner)}, ` : ""}${lane.name}`],
    ["line", label.file && element("span", { title: fullPlace(label) }, shortPlace(label))],
    ["launched", launch_ns !== null && `${duration(item.start_ns - launch_ns)} before it ran`],
    ["advice", causes.find((share) => share.cause === label.cause)?.advice],
    ...selected.arguments,
    ["full name", label.short && label.name],
  ];
  const withCode = [item, ...stack.toReversed()].find(
    (span) => labels[span.label].file && labels[span.label].line,
  );
  if (withCode) showCode(withCode.label);
  return [
    element(
      "h2",
      { title: label.name },
      swatch(label),
      shortName(label) || lane.name,
      " ",
      faint(label.cause ? "" : label.kind),
    ),
    box(
      "columns",
      section(
        "Event",
        element(
          "dl",
          {},
          facts.map(([name, value]) => value && [element("dt", {}, name), element("dd", {}, value)]),
        ),
      ),
      ops.length > 0 && section("Launched", element("ol", {}, ops.map(entry))),
      stack.length > 0 &&
        section(
          label.cause ? "The host was in" : launch_ns === null ? "Called from" : "Launched from",
          element("ol", {}, stack.toReversed().map(entry)),
        ),
      withCode && source.server && code,
    ),
  ];
}

/** @param {HTMLElement} code @param {Label} label @param {Excerpt | null} excerpt */
function fillCode(code, label, excerpt) {
  code.className = "source";
  const title = element("h3", { title: excerpt?.path ?? fullPlace(label) }, shortPlace(label));
  if (!excerpt) {
    const fix =
      "It is not under the working folder. To allow another, start the viewer with --source FOLDER.";
    return fill(code, title, element("p", {}, faint(`${label.file} is not shown. ${fix}`)));
  }
  if (!excerpt.path.endsWith(label.file ?? "")) title.append(faint(` recorded as ${label.file}`));
  const lines = excerpt.lines.map((text, index) => {
    const number = excerpt.first_line + index;
    return element(
      "div",
      { ariaCurrent: number === label.line ? "true" : null },
      faint(String(number).padStart(5), "  "),
      text,
    );
  });
  const listing = element("pre", { tabIndex: 0 }, lines);
  fill(code, title, listing);
  const current = lines.find((line) => line.ariaCurrent);
  if (current) listing.scrollTop = current.offsetTop - listing.clientHeight / 2 + current.offsetHeight;
}
