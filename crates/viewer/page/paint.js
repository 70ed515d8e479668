// Paints a timeline once. The picture may be of an earlier window, and is then stretched to this one.

import { channelsOf, colourOf, fillOf, inkOn } from "./colours.js";
import { LEVEL_HEIGHT, Lanes } from "./lanes.js";
import { mentions } from "./snapshot.js";
import { duration, moment, shortName } from "./units.js";

export const RULER_HEIGHT = 24;
const FONT = "11px system-ui, sans-serif";
const PIXELS_PER_TICK = 130;
const MIN_WIDTH_FOR_TEXT = 24;
const UNMATCHED_ALPHA = 0.22;
/** One short event in a pixel must still be seen, but a busy device must not look idle. */
const FAINTEST_CROWD = { events: 0.45, gaps: 0.08 };

/** @typedef {{fill: string | CanvasPattern, channels: number[], ink: string, text: string, alpha: number}} Look */

export class Painter {
  /** @type {Map<number, Look>} */
  #looks = new Map();
  #looksKey = "";
  /** A level has too many crowds to paint one by one, so they are put in this line of pixels and stretched. */
  #line = /** @type {OffscreenCanvasRenderingContext2D} */ (new OffscreenCanvas(1, 1).getContext("2d"));

  /** @param {import("./timeline.js").Timeline} timeline */
  constructor(timeline) {
    this.timeline = timeline;
    this.context = /** @type {CanvasRenderingContext2D} */ (timeline.canvas.getContext("2d"));
  }

  /** @param {string} name */
  #colour(name) {
    return getComputedStyle(this.timeline.canvas).getPropertyValue(`--${name}`);
  }

  /** @param {number} id @param {Legend} labels */
  #look(id, labels) {
    let look = this.#looks.get(id);
    if (!look) {
      const [label, { search }] = [labels[id], this.timeline];
      const alpha = !search || mentions(label, search.toLowerCase()) ? 1 : UNMATCHED_ALPHA;
      const ink = alpha < 1 ? this.#colour("text") : inkOn(label);
      const text = shortName(label).slice(0, 300);
      look = { fill: fillOf(label, this.context), channels: channelsOf(label), ink, text, alpha };
      this.#looks.set(id, look);
    }
    return look;
  }

  /** @param {import("./lanes.js").Band[]} bands */
  paint(bands) {
    const { context, timeline } = this;
    const { canvas, width, height, picture } = timeline;
    const key = `${document.documentElement.dataset.theme} ${timeline.search}`;
    if (key !== this.#looksKey) this.#looks.clear();
    this.#looksKey = key;
    Object.assign(canvas, {
      width: Math.round(width * devicePixelRatio),
      height: Math.round(height * devicePixelRatio),
    });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: FONT, textBaseline: "middle", fillStyle: this.#colour("grid") });
    context.imageSmoothingEnabled = false;
    this.#line.canvas.width = Math.ceil(width);

    const { ticks, step } = this.#ticks();
    for (const time of ticks) context.fillRect(Math.round(timeline.xOf(time)), 0, 1, height);
    context.save();
    context.translate(0, RULER_HEIGHT - timeline.scrollTop);
    for (const band of bands) context.fillRect(0, band.top + band.height - 1, width, 1);
    for (const strip of picture?.rows ?? []) {
      const band = timeline.lanes.byLane.get(strip.lane);
      if (picture && band && strip.level < band.levels) this.#strip(strip, band, picture);
    }
    context.globalAlpha = 1;
    if (timeline.selected) this.#selection(timeline.selected);
    context.restore();

    context.fillStyle = this.#colour("surface");
    context.fillRect(0, 0, width, RULER_HEIGHT);
    context.fillStyle = this.#colour("faint");
    for (const time of ticks) {
      const x = Math.round(timeline.xOf(time));
      context.fillRect(x, 6, 1, RULER_HEIGHT - 6);
      context.fillText(moment(time, step), x + 5, RULER_HEIGHT / 2 + 2);
    }
    this.#whereInTrace();
    if (timeline.range) this.#range(timeline.range);
  }

  #ticks() {
    const {
      window: [from, to],
      width,
    } = this.timeline;
    const least = Math.max(1, ((to - from) * PIXELS_PER_TICK) / width);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * ([1, 2, 5].find((factor) => factor * power >= least * 0.75) ?? 10);
    const first = Math.floor(from / step);
    return {
      step,
      ticks: Array.from({ length: Math.ceil((to - from) / step) + 1 }, (_, index) => (first + index) * step),
    };
  }

  /** Cuts an interval to a little more than the canvas, which loses precision far outside. @param {number} start @param {number} end */
  #extent(start, end) {
    const { timeline } = this;
    const [left, right] = [
      Math.max(timeline.xOf(start), -4),
      Math.min(timeline.xOf(end), timeline.width + 4),
    ];
    return left > right ? null : { left, width: Math.max(right - left, 1) };
  }

  /** @param {Strip} strip @param {number} top @param {Picture} picture */
  #crowds({ lane, crowds }, top, { from_ns, step_ns, labels }) {
    const [{ context, timeline }, { width }] = [this, this.#line.canvas];
    const faintest = timeline.lanes.lanes[lane].kind === "idle" ? FAINTEST_CROWD.gaps : FAINTEST_CROWD.events;
    const [origin, scale, image] = [
      timeline.xOf(from_ns),
      step_ns / timeline.nanosPerPixel,
      new ImageData(width, 1),
    ];
    const { data } = image;
    for (const [step, steps, label, eighths] of crowds) {
      // Whole pixels, or neighbours would leave seams.
      const start = Math.round(origin + step * scale);
      const left = Math.max(start, 0);
      const right = Math.min(Math.max(Math.round(origin + (step + steps) * scale), start + 1), width);
      if (left >= right) continue;
      const look = this.#look(label, labels);
      const alpha = look.alpha * (faintest + ((1 - faintest) * eighths) / 8);
      if (typeof look.fill !== "string") {
        Object.assign(context, { fillStyle: look.fill, globalAlpha: alpha });
        context.fillRect(left, top, right - left, LEVEL_HEIGHT - 1);
        continue;
      }
      // Of those that share a pixel, the densest shows.
      for (let at = 4 * left; at < 4 * right; at += 4) {
        if (data[at + 3] > 255 * alpha) continue;
        for (let channel = 0; channel < 3; channel++) data[at + channel] = look.channels[channel];
        data[at + 3] = 255 * alpha;
      }
    }
    this.#line.putImageData(image, 0, 0);
    context.globalAlpha = 1;
    context.drawImage(this.#line.canvas, 0, top, width, LEVEL_HEIGHT - 1);
  }

  /** @param {Strip} strip @param {import("./lanes.js").Band} band @param {Picture} picture */
  #strip(strip, band, picture) {
    const [{ context }, top, { from_ns, step_ns, labels }] = [this, Lanes.topOf(band, strip.level), picture];
    const { readings } = this.timeline.lanes.lanes[strip.lane];
    if (strip.crowds.length) this.#crowds(strip, top, picture);
    for (const [start, length, label] of strip.slices) {
      const [extent, look] = [
        this.#extent(from_ns + start, from_ns + start + length),
        this.#look(label, labels),
      ];
      if (!extent) continue;
      context.fillStyle = look.fill;
      context.globalAlpha = look.alpha;
      context.fillRect(extent.left, top, extent.width - Number(extent.width > 4), LEVEL_HEIGHT - 1);
      if (extent.width >= MIN_WIDTH_FOR_TEXT)
        this.#caption(look, Math.max(extent.left, 0), extent.left + extent.width, top);
    }
    if (!readings) return;
    const [floor, ceiling, height] = [Math.min(0, readings[0]), Math.max(0, readings[1]), band.height - 8];
    /** @param {number} value */
    const yOf = (value) => top + height * (1 - (value - floor) / (ceiling - floor || 1));
    context.fillStyle = colourOf({ kind: "counter", name: "" });
    for (const [step, steps, low, high] of strip.readings) {
      const extent = this.#extent(from_ns + step * step_ns, from_ns + (step + steps) * step_ns);
      if (!extent) continue;
      const [left, right] = [Math.round(extent.left), Math.round(extent.left + extent.width)];
      context.globalAlpha = 0.45;
      context.fillRect(left, yOf(high), right - left, yOf(0) - yOf(high));
      context.globalAlpha = 1;
      context.fillRect(left, yOf(high), right - left, yOf(low) - yOf(high) + 2);
    }
  }

  /** @param {Look} look @param {number} left @param {number} right @param {number} top */
  #caption({ text, ink, alpha }, left, right, top) {
    const [{ context }, room] = [this, right - left - 8];
    const needed = context.measureText(text).width;
    const shown =
      needed <= room ? text : `${text.slice(0, Math.max(0, Math.floor((text.length * room) / needed) - 2))}…`;
    Object.assign(context, { fillStyle: ink, globalAlpha: Math.max(alpha, 0.5) });
    if (shown.length > 1 || needed <= room) context.fillText(shown, left + 4, top + LEVEL_HEIGHT / 2, room);
  }

  /** @param {Selected} selected */
  #selection({ item, stack, ops, launch_ns }) {
    const { context, timeline } = this;
    const band = timeline.lanes.byLane.get(item.lane);
    const extent = this.#extent(item.start_ns, item.end_ns);
    context.strokeStyle = context.fillStyle = this.#colour("text");
    if (band && extent && item.level < band.levels) {
      context.lineWidth = 2;
      const height = timeline.lanes.lanes[item.lane].readings ? band.height - 6 : LEVEL_HEIGHT - 1;
      context.strokeRect(extent.left, Lanes.topOf(band, item.level), extent.width, height);
    }
    const caller = stack.at(-1);
    if (caller && launch_ns !== null) this.#launch({ ...caller, start_ns: launch_ns }, item);
    for (const op of ops) this.#launch(item, op);
  }

  /** @param {Position} call @param {Position} op */
  #launch(call, op) {
    const { context, timeline } = this;
    const [from, to] = [call, op].map(({ lane, level, start_ns }) => {
      const band = timeline.lanes.byLane.get(lane);
      const x = Math.max(-1e5, Math.min(timeline.xOf(start_ns), 1e5));
      return band && { x, y: Lanes.topOf(band, level) + LEVEL_HEIGHT / 2 };
    });
    if (!from || !to) return;
    context.lineWidth = 1.25;
    // Along the edge of the op's row, where it crosses no name.
    const y = to.y + LEVEL_HEIGHT / 2 + 1;
    context.stroke(new Path2D(`M${from.x} ${from.y}V${y}H${to.x - 5}`));
    context.fill(new Path2D(`M${to.x} ${y}l-7 -4v8z`));
  }

  #whereInTrace() {
    const {
      window: [from, to],
      whole: [first, last],
      width,
    } = this.timeline;
    const scale = width / (last - first);
    this.context.fillStyle = this.#colour("accent");
    this.context.fillRect(
      Math.min((from - first) * scale, width - 6),
      0,
      Math.max((to - from) * scale, 6),
      3,
    );
  }

  /** @param {Interval} range */
  #range([from, to]) {
    const [{ context }, extent] = [this, this.#extent(from, to)];
    if (!extent) return;
    const [text, { left, width }, { height }] = [duration(to - from), extent, this.timeline];
    Object.assign(context, { fillStyle: this.#colour("accent"), globalAlpha: 0.12 });
    context.fillRect(left, 0, width, height);
    context.globalAlpha = 1;
    for (const x of [left, left + width]) context.fillRect(x, 0, 1, height);
    const textWidth = context.measureText(text).width;
    context.fillRect(left + (width - textWidth) / 2 - 6, 4, textWidth + 12, RULER_HEIGHT - 6);
    context.fillStyle = this.#colour("background");
    context.fillText(text, left + (width - textWidth) / 2, RULER_HEIGHT / 2 + 1);
  }
}
