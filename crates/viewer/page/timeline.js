// A timeline: its window, what is selected, and the picture that it keeps fetching for them.

import { swatch } from "./colours.js";
import { announce, box, element, faint, fill, latestOnly } from "./dom.js";
import { followPointer } from "./gestures.js";
import { LEVEL_HEIGHT, Lanes } from "./lanes.js";
import { Painter, RULER_HEIGHT } from "./paint.js";
import { duration, reading, shortName, shortPlace } from "./units.js";

const SHORTEST_WINDOW_NS = 50;
/** What is fetched beyond the edges, so that a small move shows no blank: a share of the width, and pixels of height. */
const [SIDE_MARGIN, END_MARGIN] = [0.15, 100];
const POINTER_REACH = 3;
/** How many lanes the up and down keys try, for one with something in it. */
const MAX_LANES_TRIED = 16;

export class Timeline {
  /** @type {Picture | undefined} */
  picture;
  /** @type {Selected | null} */
  selected = null;
  /** @type {Interval | undefined} */
  range;
  search = "";
  width = 1;
  height = 1;
  /** Called when the window, the scrolling or the lanes change. @type {() => unknown} */
  onMove = () => {};
  /** Called when an item or a range is selected. @type {() => unknown} */
  onSelect = () => {};
  canvas = element("canvas", {
    tabIndex: 0,
    role: "application",
    ariaLabel: "Timeline. W and S zoom, A and D pan, and the arrow keys select.",
  });
  #tip = element("div", { className: "tip", hidden: true });
  /** @type {number | undefined} */
  #pointerX;
  #frame = 0;
  #asked = "";
  #isFetching = false;
  #latest = latestOnly();

  /** @param {Source} source */
  constructor(source) {
    const { start_ns, end_ns } = source.overview;
    this.source = source;
    /** @type {Interval} */
    this.whole = [start_ns, Math.max(end_ns, start_ns + SHORTEST_WINDOW_NS)];
    /** @type {Interval} */
    this.window = this.whole;
    this.lanes = new Lanes(source.overview, () => this.#moved());
    this.painter = new Painter(this);
    this.scale = box("scale");
    this.scroller = box("scroller", box("stage", this.scale, this.canvas), this.lanes.element);
    this.element = element("div", { className: "timeline", ariaBusy: "true" }, this.scroller, this.#tip);
    this.scroller.onscroll = () => this.#moved();
    new ResizeObserver(() => this.redraw()).observe(this.scroller);
    addEventListener("themechange", () => this.redraw());
    followPointer(this);
  }

  get scrollTop() {
    return this.scroller.scrollTop;
  }

  set scrollTop(top) {
    this.scroller.scrollTop = top;
  }

  get nanosPerPixel() {
    return (this.window[1] - this.window[0]) / this.width;
  }

  /** @param {number} time */
  xOf(time) {
    return (time - this.window[0]) / this.nanosPerPixel;
  }

  /** @param {number} x */
  timeAt(x) {
    return this.window[0] + x * this.nanosPerPixel;
  }

  /** @param {Interval} window */
  show([from, to]) {
    const [first, last] = this.whole;
    const length = Math.max(SHORTEST_WINDOW_NS, Math.min(to - from, last - first));
    const start = Math.max(first, Math.min((from + to - length) / 2, last - length));
    this.window = [start, start + length];
    this.#tip.hidden = true;
    this.#moved();
  }

  /** @param {number} nanos */
  pan(nanos) {
    this.show([this.window[0] + nanos, this.window[1] + nanos]);
  }

  /** @param {number} factor */
  zoom(factor, x = this.#pointerX ?? this.width / 2) {
    const [[from, to], pivot] = [this.window, this.timeAt(x)];
    factor = Math.max(factor, SHORTEST_WINDOW_NS / (to - from));
    this.show([pivot - (pivot - from) * factor, pivot + (to - pivot) * factor]);
  }

  frameSelection() {
    const item = this.selected?.item;
    const [from, to] = item ? [item.start_ns, item.end_ns] : (this.range ?? this.window);
    // A cause is often one part of a longer gap.
    const lengths = item && this.selected?.labels[item.label].cause ? 4 : 1;
    const margin = item ? lengths * Math.max(to - from, 500) : (to - from) / 10;
    // A report has nothing finer than its one picture.
    const least = this.source.server ? 0 : 50 * (this.picture?.step_ns ?? 0);
    this.show([from - Math.max(margin, least), to + Math.max(margin, least)]);
  }

  /**
   * Returns whether there was anything to select.
   * @param {Promise<Selected | null>} answer
   * @param {"stay" | "follow" | "frame"} motion To follow is to move only as far as it takes to see it.
   */
  async select(answer, motion) {
    const selected = await this.#latest(answer);
    if (!selected && motion !== "stay") return false;
    this.selected = selected;
    this.onSelect();
    if (selected && motion !== "stay") {
      const [{ item }, [from, to]] = [selected, this.window];
      if (motion === "frame" || item.end_ns - item.start_ns < 2 * this.nanosPerPixel) this.frameSelection();
      else if (item.end_ns <= from || item.start_ns >= to) this.pan(item.start_ns - from - (to - from) / 3);
      this.#scrollTo(item);
    }
    this.redraw();
    return selected !== null;
  }

  /** @param {number} process @param {Interval} [range] */
  showProcess(process, range) {
    this.selected = null;
    this.selectRange(range);
    if (range) this.frameSelection();
    else this.show(this.whole);
    this.scrollTop = this.lanes.bands.find((band) => band.process.process === process)?.top ?? 0;
  }

  /** @param {Position} position */
  #scrollTo({ lane, level }) {
    const top = Lanes.topOf(this.lanes.reveal(lane, level), level);
    const room = this.scroller.clientHeight - RULER_HEIGHT - 2 * LEVEL_HEIGHT;
    const header = this.lanes.bands.findLast((band) => band.lane === undefined && band.top < top)?.top ?? 0;
    if (top < this.scrollTop || top > this.scrollTop + room)
      this.scrollTop = top - header < room ? header : top - room / 2;
    this.#moved();
  }

  /** @param {number} y */
  #levelAt(y) {
    const top = y - RULER_HEIGHT + this.scrollTop;
    const [band] = y < RULER_HEIGHT ? [] : this.lanes.between(top, top + 0.01);
    return band?.lane === undefined ? null : { lane: band.lane, level: Lanes.levelAt(band, top) };
  }

  /** @param {number} x @param {number} y */
  async selectAt(x, y) {
    const row = this.#levelAt(y);
    if (!row) return this.selectRange(undefined);
    await this.select(
      this.source.pick(row.lane, row.level, this.timeAt(x), POINTER_REACH * this.nanosPerPixel),
      "stay",
    );
  }

  /** @param {Interval | undefined} range */
  sketchRange(range) {
    this.range = range && [Math.round(range[0]), Math.max(Math.round(range[1]), Math.round(range[0]) + 1)];
    this.redraw();
  }

  /** @param {Interval | undefined} range */
  selectRange(range) {
    this.sketchRange(range);
    this.select(Promise.resolve(null), "stay");
  }

  /** @param {"after" | "before"} goal */
  async stepAlong(goal) {
    const from = this.selected?.item ?? {
      lane: 0,
      level: 0,
      start_ns: this.window[goal === "after" ? 0 : 1],
    };
    const filter = this.selected ? { lane: from.lane, level: from.level } : {};
    if (!(await this.select(this.source.find(filter, goal, from), "follow")))
      announce("There is nothing further on this row.");
  }

  /** Selects the caller or a callee, or else an item of the next lane. @param {"up" | "down"} direction */
  async stepAcross(direction) {
    if (!this.selected) return this.stepAlong("after");
    const [{ lane, level, start_ns, end_ns }, step] = [this.selected.item, direction === "up" ? -1 : 1];
    const [middle, reach] = [(start_ns + end_ns) / 2, (end_ns - start_ns) / 2];
    if (
      level + step >= 0 &&
      (await this.select(this.source.pick(lane, level + step, middle, reach), "follow"))
    )
      return;
    for (
      let next = lane + step;
      next in this.lanes.lanes && Math.abs(next - lane) <= MAX_LANES_TRIED;
      next += step
    ) {
      if (await this.select(this.source.pick(next, 0, middle, this.width * this.nanosPerPixel), "follow"))
        return;
    }
  }

  /** @param {{x: number, y: number} | null} pointer */
  point(pointer) {
    this.#pointerX = pointer?.x;
    const about = pointer && this.#describe(pointer.x, pointer.y);
    this.canvas.style.cursor = about ? "pointer" : pointer && pointer.y < RULER_HEIGHT ? "col-resize" : "";
    this.#tip.hidden = !about;
    if (!about) return;
    fill(this.#tip, about);
    const left = Math.min(
      this.canvas.offsetLeft + pointer.x + 14,
      this.element.clientWidth - this.#tip.offsetWidth - 4,
    );
    const top = pointer.y + (pointer.y > this.height - 70 ? -this.#tip.offsetHeight - 8 : 18);
    Object.assign(this.#tip.style, { left: `${left}px`, top: `${top}px` });
  }

  /** @param {number} x @param {number} y @returns {Child} */
  #describe(x, y) {
    const row = this.#levelAt(y);
    if (!row || !this.picture) return null;
    const { from_ns, step_ns, rows, labels } = this.picture;
    const [time, strips] = [
      this.timeAt(x) - from_ns,
      rows.filter((other) => other.lane === row.lane && other.level === row.level),
    ];
    /** @param {number} at @returns {(extent: number[]) => boolean} */
    const holds =
      (at) =>
      ([start, length]) =>
        start <= at && at <= start + length;
    const values = strips[0]?.readings.find(holds(time / step_ns));
    if (values)
      return [...new Set(values.slice(2))]
        .map((value) => reading(value, this.lanes.lanes[row.lane].unit))
        .join(" to ");
    const slice = strips.flatMap((strip) => strip.slices).findLast(holds(time));
    const hit = slice ?? strips.flatMap((strip) => strip.crowds).findLast(holds(time / step_ns));
    if (!hit) return null;
    const label = labels[hit[2]];
    const length = slice ? duration(slice[1]) : "the longest of short events";
    return [
      box("", swatch(label), shortName(label)),
      faint([length, shortPlace(label)].filter(Boolean).join(" · ")),
    ];
  }

  #moved() {
    this.redraw();
    this.onMove();
  }

  redraw() {
    this.element.ariaBusy = "true";
    if (this.#frame) return;
    this.#frame = requestAnimationFrame(() => {
      this.#frame = 0;
      if (!this.scroller.clientWidth) return;
      this.width = Math.max(1, this.scroller.clientWidth - this.scale.offsetWidth);
      this.height = this.scroller.clientHeight;
      const bands = this.lanes.between(
        this.scrollTop - END_MARGIN,
        this.scrollTop + this.height + END_MARGIN,
      );
      this.#fetch(bands);
      fill(this.scale, `${duration(this.window[1] - this.window[0])} shown`);
      this.lanes.showNames(bands);
      this.painter.paint(bands);
      this.element.ariaBusy = String(this.#isFetching);
    });
  }

  /** Fetches one picture at a time. When it comes, the next is asked for if the view has moved on. @param {import("./lanes.js").Band[]} bands */
  async #fetch(bands) {
    const [[from, to], top] = [this.window, this.scrollTop];
    /** @type {Parameters<Source["picture"]>} */
    const question = [
      [from - (to - from) * SIDE_MARGIN, to + (to - from) * SIDE_MARGIN],
      this.width * (1 + 2 * SIDE_MARGIN),
      bands.flatMap((band) => {
        const [first, last] = [top - END_MARGIN, top + this.height + END_MARGIN].map((y) =>
          Lanes.levelAt(band, y),
        );
        return band.lane === undefined ? [] : [[band.lane, first, last + 1]];
      }),
    ];
    if (this.#isFetching || this.#asked === String(question)) return;
    [this.#isFetching, this.#asked] = [true, String(question)];
    try {
      this.picture = await this.source.picture(...question);
    } finally {
      this.#isFetching = false;
      this.redraw();
    }
  }
}
