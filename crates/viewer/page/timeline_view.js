// The timeline's tab: its tools, the panel below it, and its part of the URL.

import { causeLabel, swatch } from "./colours.js";
import { details } from "./details.js";
import { announce, box, button, element, faint, fill, isShortcut } from "./dom.js";
import { followKeys } from "./gestures.js";
import { rangePanel } from "./range.js";
import * as state from "./state.js";
import { Timeline } from "./timeline.js";

/** @implements {View} */
export class TimelineView {
  #panel = element("aside", { className: "panel", ariaLabel: "Selection", ariaLive: "polite", hidden: true });
  #search = element("input", { type: "search", placeholder: "Search  /", ariaLabel: "Search" });
  #outcome = element("span", { className: "faint", role: "status" });

  /** @param {Source} source */
  constructor(source) {
    const timeline = (this.timeline = new Timeline(source));
    const { why, lanes } = source.overview;
    const causes = new Set(
      [...why.devices, ...why.hosts].flatMap((explained) => explained.causes.map(({ cause }) => cause)),
    );
    const { server } = source;
    const download =
      server &&
      button("Download for Perfetto", () => this.#download(server), "The events in the visible window");
    const tools = box(
      "tools",
      this.#search,
      button("‹", () => this.#find("before"), "Previous match (Shift+Enter)"),
      button("›", () => this.#find("after"), "Next match (Enter)"),
      this.#outcome,
      box(
        "legend",
        [...causes].map((cause) => element("span", {}, swatch(causeLabel(cause)), cause)),
      ),
      button("Whole trace", () => timeline.show(timeline.whole), "Zoom out (0)"),
      download,
    );
    this.element = box(
      "view",
      tools,
      lanes.length ? timeline.element : element("p", { className: "empty" }, "This trace holds no events."),
      this.#panel,
    );

    timeline.onMove = () => {
      const isWhole = String(timeline.window) === String(timeline.whole);
      const levels = [...timeline.lanes.chosen].flat();
      const closed = [...timeline.lanes.closedProcesses];
      if (this.element.isConnected)
        state.set({
          window: isWhole ? null : timeline.window,
          top: timeline.scrollTop ? [timeline.scrollTop] : null,
          levels,
          closed,
        });
    };
    timeline.onSelect = () => {
      const { selected, range } = timeline;
      state.set({
        range,
        item: selected && [selected.item.lane, selected.item.level, selected.item.start_ns],
      });
      const close = element(
        "button",
        {
          className: "close",
          ariaLabel: "Close",
          onclick: () => timeline.selectRange(selected ? range : undefined),
        },
        "×",
      );
      if (this.#panel.contains(document.activeElement)) timeline.canvas.focus();
      this.#panel.hidden = !selected && !range;
      fill(this.#panel, selected ? details(timeline, selected) : range && rangePanel(timeline, range), close);
    };
    this.#search.oninput = () => {
      state.set({ search: (timeline.search = this.#search.value) });
      fill(this.#outcome);
      timeline.redraw();
    };
    this.#search.onkeydown = ({ key, shiftKey }) => {
      if (key === "Enter") this.#find(shiftKey ? "before" : "after");
      if (key === "Escape") timeline.canvas.focus();
    };
    followKeys(timeline, () => this.element.isConnected);
    addEventListener("keydown", (event) => {
      if (!this.element.isConnected || !isShortcut(event) || !["/", "n", "N"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "/") this.#search.select();
      else this.#find(event.key === "n" ? "after" : "before");
    });
  }

  async show() {
    const { timeline } = this;
    const { lanes, source } = timeline;
    /** @param {string} name */
    const list = (name) => state.numbers(name, state.get(name).split("_").length) ?? [];
    const [window, [top = 0], [lane = -1, level = 0, start] = []] = [
      state.interval("window"),
      list("top"),
      state.numbers("item", 3),
    ];
    lanes.chosen = new Map(
      list("levels").flatMap((lane, index, all) => (index % 2 ? [] : [[lane, all[index + 1] ?? 1]])),
    );
    lanes.closedProcesses = new Set(list("closed"));
    lanes.lay();
    timeline.scrollTop = top;
    timeline.search = this.#search.value = state.get("search");
    timeline.range = state.interval("range");
    timeline.show(window ?? timeline.whole);
    await timeline.select(
      lane in lanes.lanes && level >= 0 ? source.pick(lane, level, start, 0) : Promise.resolve(null),
      "stay",
    );
  }

  /** Selects the next match, and wraps around at the ends. @param {"after" | "before"} goal */
  async #find(goal) {
    const { timeline } = this;
    if (!timeline.search) return this.#search.focus();
    /** @param {Interval} window */
    const edge = ([from, to]) => ({
      lane: 0,
      level: 0,
      start_ns: goal === "after" ? Math.floor(from) - 1 : Math.ceil(to) + 1,
    });
    /** @param {Position} from */
    const tryFrom = (from) =>
      timeline.select(timeline.source.find({ text: timeline.search }, goal, from), "follow");
    fill(this.#outcome);
    if (await tryFrom(timeline.selected?.item ?? edge(timeline.window))) return;
    fill(this.#outcome, (await tryFrom(edge(timeline.whole))) ? "went round" : "no match");
  }

  /** @param {import("./server.js").Server} server */
  async #download(server) {
    fill(this.#outcome, faint("exporting…"));
    const href = URL.createObjectURL(
      await server.perfetto(this.timeline.window).finally(() => fill(this.#outcome)),
    );
    element("a", { href, download: "window.pftrace" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    announce("Open window.pftrace in Perfetto.");
  }
}
