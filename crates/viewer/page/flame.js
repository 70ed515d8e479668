// The flame graph's tab. Callers are on top, and a click makes a frame the whole.

import { colourOf } from "./colours.js";
import { box, button, choice, element, faint, fill, latestOnly, link } from "./dom.js";
import { mentions } from "./snapshot.js";
import * as state from "./state.js";
import { doubts } from "./trust.js";
import { counted, duration, fullPlace, processName, share, shortName, shortPlace } from "./units.js";

const LEVEL_HEIGHT = 19;
/** A frame that has less of the width than this is not drawn. */
const NARROWEST = 0.0015;
const STEP = "ProfilerStep";
const MAX_PROCESSES_LISTED = 2000;

/** @typedef {{id: number, label: Label, total: number, count: number, parent?: Frame, children: Map<string, Frame>}} Frame */

/** PyTorch's profiler gives each step a name of its own. @param {Label} label @returns {Label} */
const withoutNumber = (label) =>
  /^ProfilerStep#\d+$/.test(label.name) ? { kind: label.kind, name: STEP } : label;

/** Frames that are hidden give their callees to their caller. @param {FlameNode[]} nodes @param {Legend} labels @param {(label: Label) => boolean} hides */
function treeOf(nodes, labels, hides) {
  /** @type {Frame} */
  const root = {
    id: -1,
    label: { kind: "all", name: "all threads", library: true },
    total: 0,
    count: 0,
    children: new Map(),
  };
  /** @type {Frame[]} */
  const frames = [];
  for (const [above, id, total, count] of nodes) {
    const parent = frames[above] ?? root;
    const label = withoutNumber(labels[id]);
    const key = `${label.kind} ${label.name} ${fullPlace(label)}`;
    const frame = parent.children.get(key) ?? {
      id,
      label,
      total: 0,
      count: 0,
      parent,
      children: new Map(),
    };
    frames.push(hides(frame.label) ? parent : frame);
    if (hides(frame.label)) continue;
    parent.children.set(
      key,
      Object.assign(frame, { total: frame.total + total, count: frame.count + count }),
    );
    if (parent === root) root.total += total;
  }
  return root;
}

/** @param {Frame} frame @returns {Frame[]} */
const pathTo = (frame) => (frame.parent ? [...pathTo(frame.parent), frame] : [frame]);

/** @param {Frame} frame */
const calleeTime = (frame) => [...frame.children.values()].reduce((sum, child) => sum + child.total, 0);

/** @param {Source} source @param {GoTo} goTo @returns {View} */
export function flameView(source, goTo) {
  const { overview, server } = source;
  const [graph, about, latest] = [
    box("flames"),
    element("div", { className: "about", ariaLive: "polite" }),
    latestOnly(),
  ];
  /** @param {string} name @returns {(value: string) => void} */
  const setting = (name) => (value) => state.go({ [name]: value, frame: null });
  const kinds = [
    overview.summary.samples > 0 && "samples",
    (overview.summary.spans > 0 || !overview.summary.samples) && "calls",
  ];
  const of = choice(
    "Of",
    kinds.flatMap((kind) => (kind ? [[kind, `Of ${kind}`]] : [])),
    setting("of"),
  );
  const scope = choice(
    "Time",
    [
      ["", "Whole trace"],
      ["window", "The timeline's window"],
      ["range", "The selected range"],
    ],
    setting("scope"),
  );
  const processes = overview.processes
    .slice(0, MAX_PROCESSES_LISTED)
    .map((process) => [String(process.process), processName(process)]);
  const process = choice("Process", [["", "All processes"], ...processes], setting("process"));
  const own = element("input", { type: "checkbox", onchange: () => setting("own")(own.checked ? "1" : "") });
  const search = element("input", { type: "search", placeholder: "Highlight", ariaLabel: "Highlight" });
  /** @type {{question: string, answer: Promise<Flames>} | undefined} */
  let asked;
  let root = treeOf([], {}, () => false);

  /** @returns {Parameters<Source["flames"]>} */
  const chosenPart = () => [state.interval(scope.value), process.value ? Number(process.value) : undefined];

  /** A frame that is only pointed at would be gone before its link was reached. @param {Frame} frame */
  const describe = (frame, hasLink = true) => {
    const [{ label, total, count }, [window, process]] = [frame, chosenPart()];
    const what =
      label.name === STEP
        ? { text: STEP }
        : { kinds: label.kind, name: label.name, file: label.file, line: label.line };
    const go = () => goTo({ ...what, process, from: window?.[0], to: window?.[1] });
    const self = `self ${duration(Math.max(0, total - calleeTime(frame)))}`;
    const facts = [
      duration(total),
      share(total, root.total),
      frame.parent && self,
      count && of.value === "calls" && counted(count, "call"),
      shortPlace(label),
    ];
    fill(
      about,
      element("b", {}, shortName(label)),
      faint(facts.filter(Boolean).join(" · ")),
      hasLink && frame.parent && label.kind !== "smaller" && link("Show the longest on the timeline", go),
    );
  };

  const draw = () => {
    const ids = state.get("frame").split("_").map(parseFloat);
    const focus = ids.reduce(
      (frame, id) => [...frame.children.values()].find((child) => child.id === id) ?? frame,
      root,
    );
    const [text, hadFocus] = [search.value.toLowerCase(), graph.contains(document.activeElement)];
    /** @type {Map<Frame, HTMLElement>} */
    const shown = new Map();
    let levels = 0;
    /** @param {Frame} frame @param {number} level @param {number} left @param {number} width */
    const add = (frame, level, left, width) => {
      const { label } = frame;
      const style = {
        left: `${100 * left}%`,
        width: `${100 * width}%`,
        top: `${level * LEVEL_HEIGHT}px`,
        background: frame.parent ? colourOf(label) : "",
      };
      const zoom = () =>
        state.go({
          frame: pathTo(frame)
            .slice(1)
            .map((step) => step.id),
        });
      const made = button(
        width > 0.015 && shortName(label),
        zoom,
        `${shortName(label)}\n${duration(frame.total)}\n${fullPlace(label)}`,
      );
      Object.assign(made.style, style);
      Object.assign(made, {
        tabIndex: frame === focus ? 0 : -1,
        onfocus: () => describe(frame),
        onpointerenter: () => describe(frame, false),
      });
      made.classList.toggle("unmatched", !mentions(label, text));
      made.onkeydown = (event) => {
        const siblings = [...shown.keys()].filter((other) => other.parent === frame.parent);
        const [place, callee] = [
          siblings.indexOf(frame),
          [...shown.keys()].find((other) => other.parent === frame),
        ];
        const next = {
          ArrowUp: frame.parent,
          ArrowDown: callee,
          ArrowLeft: siblings[place - 1],
          ArrowRight: siblings[place + 1],
        }[event.key];
        if (event.key.startsWith("Arrow")) event.preventDefault();
        if (next) shown.get(next)?.focus();
      };
      shown.set(frame, made);
      levels = Math.max(levels, level + 1);
    };
    /** @param {Frame} frame @param {number} level @param {number} left @param {number} width */
    const addCallees = (frame, level, left, width) => {
      // Callees never reach beyond their caller, whatever their times add up to.
      const scale = width / Math.max(frame.total, calleeTime(frame));
      for (const child of [...frame.children.values()].sort((a, b) => b.total - a.total)) {
        if (!(child.total * scale >= NARROWEST)) break;
        add(child, level, left, child.total * scale);
        addCallees(child, level + 1, left, child.total * scale);
        left += child.total * scale;
      }
    };
    pathTo(focus).forEach((frame, level) => add(frame, level, 0, 1));
    addCallees(focus, levels, 0, 1);
    graph.style.height = `${levels * LEVEL_HEIGHT}px`;
    fill(
      graph,
      root.children.size
        ? [...shown.values()]
        : element("p", { className: "empty" }, `There are no ${of.value} here.`),
    );
    graph.onpointerleave = () => describe(focus);
    describe(focus);
    if (hadFocus) shown.get(focus)?.focus();
  };

  const show = async () => {
    for (const [name, select] of Object.entries({ of, scope, process })) {
      select.selectedIndex = Math.max(
        0,
        [...select.options].findIndex((option) => option.value === state.get(name)),
      );
    }
    scope.options[2].disabled = !state.interval("range");
    if (scope.selectedOptions[0].disabled) scope.value = "";
    own.checked = Boolean(state.get("own"));
    const question = chosenPart();
    if (asked?.question !== String(question)) {
      asked = { question: String(question), answer: source.flames(...question) };
      fill(graph, element("p", { className: "empty" }, "Summing up…"));
    }
    const flames = await latest(asked.answer);
    /** @param {Label} label */
    const hides = ({ library, kind }) =>
      own.checked && Boolean(library) && ["python", "native", "sample"].includes(kind);
    root = treeOf(of.value === "samples" ? flames.samples : flames.calls, flames.labels, hides);
    draw();
  };
  search.oninput = draw;
  const tools = box(
    "tools",
    of,
    server && [scope, processes.length > 1 && process],
    element("label", {}, own, " Hide libraries"),
    search,
  );
  return {
    element: box(
      "view padded",
      tools,
      doubts(/** @type {Loss[]} */ (overview.summary.doubts)),
      about,
      box("scrolls", graph),
    ),
    show,
  };
}
