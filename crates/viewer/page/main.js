// The shell of the page: its tabs, its theme and its keys.

import { isDark } from "./colours.js";
import { diffView } from "./diff.js";
import { announce, box, button, choice, element, faint, fill, isShortcut, messageOf } from "./dom.js";
import { flameView } from "./flame.js";
import { overviewView } from "./overview.js";
import { Server, session } from "./server.js";
import { Snapshot } from "./snapshot.js";
import { sqlView } from "./sql.js";
import * as state from "./state.js";
import { tablesView } from "./tables.js";
import { TimelineView } from "./timeline_view.js";

const KEYS = [
  ["W, S, wheel", "zoom in and out"],
  ["A, D, drag, Shift+wheel", "pan"],
  ["Shift+drag, drag in the ruler", "select a range"],
  ["Arrow keys", "select the next event, the caller or a callee"],
  ["F, double click", "zoom to the selection"],
  ["M", "make the selection, or the window, a range"],
  ["0", "show the whole trace"],
  ["/, N, Shift+N", "search; next match; previous match"],
  ["Esc", "select nothing"],
  ["1 to 6", "choose a tab"],
];
/** What the URL holds of one trace, and means nothing in the other. */
const OF_ONE_SIDE = ["window", "item", "range", "top", "levels", "closed", "frame", "process"];

/** A report that is opened as a file may have no storage. @param {string} [chosen] */
function applyTheme(chosen) {
  try {
    if (chosen) localStorage.setItem("theme", chosen);
    chosen = localStorage.getItem("theme") ?? undefined;
  } catch {
    // Then the choice lasts until the page is closed.
  }
  document.documentElement.dataset.theme =
    chosen ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  dispatchEvent(new Event("themechange"));
}

/** @returns {Promise<Session & {sources: Source[]}>} */
async function load() {
  const snapshot = JSON.parse(document.getElementById("snapshot")?.textContent ?? "null");
  if (snapshot)
    return { titles: [snapshot.title], difference: null, tables: [], sources: [new Snapshot(snapshot)] };
  const loaded = await session();
  return { ...loaded, sources: await Promise.all(loaded.titles.map((_, side) => Server.open(side))) };
}

async function start() {
  const { titles, difference, tables, sources } = await load();
  /** The views that have been shown, by tab and side. @type {Map<string, View>} */
  const views = new Map();
  const side = () => Number(state.get("side") === "after" && sources.length > 1);
  /** @type {Promise<void> | void} */
  let shown;

  /** @type {GoTo} */
  const goTo = async (goal) => {
    const source = sources[side()];
    const found = "top" in goal ? null : await source.find(goal, "longest");
    if (!found && !("top" in goal)) {
      return announce(
        source.server
          ? "It is not on the timeline."
          : "This report's timeline leaves it out. `lanescope view` has it.",
      );
    }
    state.go({ tab: "timeline", item: null, search: null, range: null });
    await shown;
    const { timeline } = /** @type {TimelineView} */ (viewOf("timeline"));
    if ("top" in goal) timeline.showProcess(goal.top, goal.range);
    else await timeline.select(Promise.resolve(found), "frame");
    timeline.canvas.focus({ preventScroll: true });
  };
  /** @type {Record<string, [title: string, make: (source: Source) => View]>} */
  const tabs = {
    ...(difference && { diff: ["Diff", () => diffView(sources, titles, difference)] }),
    overview: ["Overview", ({ overview }) => overviewView(overview, goTo)],
    timeline: ["Timeline", (source) => new TimelineView(source)],
    flame: ["Flame graph", (source) => flameView(source, goTo)],
    tables: ["Tables", ({ overview }) => tablesView(overview, goTo)],
    ...(sources[0].server && { sql: ["SQL", (source) => sqlView(/** @type {Server} */ (source), tables)] }),
  };
  /** @param {string} tab */
  const viewOf = (tab) => {
    const key = tab === "diff" ? tab : `${tab} ${side()}`;
    const view = views.get(key) ?? tabs[tab][1](sources[side()]);
    views.set(key, view);
    return view;
  };

  const buttons = Object.entries(tabs).map(([name, [title]]) =>
    element("button", { name, onclick: () => state.go({ tab: name }) }, title),
  );
  const sides = choice(
    "Trace",
    titles.map((title, index) => (index ? ["after", `After: ${title}`] : ["", `Before: ${title}`])),
    (side) => state.go({ side, ...Object.fromEntries(OF_ONE_SIDE.map((name) => [name, null])) }),
  );
  const keys = element(
    "dl",
    {},
    KEYS.map(([key, action]) => [element("dt", {}, key), element("dd", {}, action)]),
  );
  const help = element(
    "dialog",
    { ariaLabel: "Keys", onclick: () => help.close() },
    element("h2", {}, "Keys"),
    keys,
    element("button", { className: "close", ariaLabel: "Close" }, "×"),
  );
  const main = element("main");
  const header = element(
    "header",
    {},
    element("b", {}, "lanescope"),
    element("nav", { ariaLabel: "Tabs" }, buttons),
    box("title", difference ? sides : faint(titles[0])),
    button("Theme", () => applyTheme(isDark() ? "light" : "dark"), "Switch between light and dark"),
    button("Keys", () => help.showModal(), "Keys (?)"),
  );
  document.title = `${titles.join(" → ")} · lanescope`;
  fill(document.body, header, main, help);

  const show = () => {
    const tab = Object.hasOwn(tabs, state.get("tab")) ? state.get("tab") : buttons[0].name;
    for (const control of buttons) control.ariaCurrent = control.name === tab ? "page" : null;
    Object.assign(sides, { selectedIndex: side(), hidden: tab === "diff" });
    const view = viewOf(tab);
    if (!view.element.isConnected) fill(main, view.element);
    shown = view.show?.();
  };
  state.onNavigation(show);
  addEventListener("themechange", show);
  addEventListener("keydown", (event) => {
    if (!isShortcut(event)) return;
    if (event.key === "?") help.showModal();
    buttons[Number(event.key) - 1]?.click();
  });
  show();
}

addEventListener("unhandledrejection", (event) => {
  // A TypeError is a fault of the page's own, and belongs in the console too.
  if (event.reason?.name === "Error") event.preventDefault();
  announce(messageOf(event.reason));
});
matchMedia("(prefers-color-scheme: dark)").onchange = () => applyTheme();
applyTheme();
start();
