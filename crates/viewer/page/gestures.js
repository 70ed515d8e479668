// The pointer and the keys that move a timeline.

import { isShortcut } from "./dom.js";
import { RULER_HEIGHT } from "./paint.js";

const CLICK_SLOP = 4;
const ZOOM_PER_WHEEL_PIXEL = 0.002;
/** A held key zooms by this many doublings a second, and pans by this many widths. */
const [ZOOM_RATE, PAN_RATE] = [4, 1.2];
/** A tap moves as far as holding for this long does. */
const TAP_SECONDS = 0.08;

/** @typedef {import("./timeline.js").Timeline} Timeline */

/** @param {Timeline} timeline */
export function followPointer(timeline) {
  const { canvas } = timeline;
  /** @type {{x: number, y: number, time: number, scrollTop: number, selects: boolean, hasMoved: boolean} | null} */
  let drag = null;
  canvas.onpointerdown = ({ offsetX: x, offsetY: y, shiftKey, pointerId, button }) => {
    if (button !== 0) return;
    const selects = shiftKey || y < RULER_HEIGHT;
    drag = { x, y, time: timeline.timeAt(x), scrollTop: timeline.scrollTop, selects, hasMoved: false };
    canvas.setPointerCapture(pointerId);
  };
  canvas.onpointermove = ({ offsetX: x, offsetY: y }) => {
    timeline.point(drag ? null : { x, y });
    if (!drag || !(drag.hasMoved ||= Math.hypot(x - drag.x, y - drag.y) > CLICK_SLOP)) return;
    const time = timeline.timeAt(x);
    if (drag.selects) return timeline.sketchRange([Math.min(time, drag.time), Math.max(time, drag.time)]);
    timeline.pan(drag.time - time);
    timeline.scrollTop = drag.scrollTop + drag.y - y;
  };
  canvas.onpointerup = () => {
    if (drag?.hasMoved && drag.selects) timeline.selectRange(timeline.range);
    if (drag && !drag.hasMoved) timeline.selectAt(drag.x, drag.y);
    drag = null;
  };
  canvas.onpointercancel = () => (drag = null);
  canvas.onpointerleave = () => timeline.point(null);
  canvas.ondblclick = () => timeline.frameSelection();
  /** @param {WheelEvent} event */
  const turn = (event) => {
    event.preventDefault();
    const scale = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const [across, down] = [event.deltaX * scale, event.deltaY * scale];
    if (event.shiftKey || Math.abs(across) > Math.abs(down))
      timeline.pan((across || down) * timeline.nanosPerPixel);
    // A pinch comes as a small turn with Ctrl.
    else
      timeline.zoom(
        Math.exp(ZOOM_PER_WHEEL_PIXEL * down * (event.ctrlKey && Math.abs(down) < 50 ? 5 : 1)),
        event.offsetX,
      );
  };
  canvas.addEventListener("wheel", turn, { passive: false });
}

/** Keys go to the timeline for as long as `listens` says so. @param {Timeline} timeline @param {() => boolean} listens */
export function followKeys(timeline, listens) {
  /** @param {number} seconds */
  const widths = (seconds) => PAN_RATE * seconds * timeline.width * timeline.nanosPerPixel;
  /** Keys go by their place on the keyboard, whatever its layout. @type {Record<string, (seconds: number) => void>} */
  const moves = {
    KeyW: (seconds) => timeline.zoom(2 ** (-ZOOM_RATE * seconds)),
    KeyS: (seconds) => timeline.zoom(2 ** (ZOOM_RATE * seconds)),
    KeyA: (seconds) => timeline.pan(-widths(seconds)),
    KeyD: (seconds) => timeline.pan(widths(seconds)),
  };
  /** @type {Record<string, () => unknown>} */
  const actions = {
    f: () => timeline.frameSelection(),
    0: () => timeline.show(timeline.whole),
    m: () =>
      timeline.selectRange(
        timeline.selected
          ? [timeline.selected.item.start_ns, timeline.selected.item.end_ns]
          : timeline.window,
      ),
    Escape: () => timeline.selectRange(undefined),
  };
  /** @type {Record<string, () => unknown>} */
  const steps = {
    ArrowLeft: () => timeline.stepAlong("before"),
    ArrowRight: () => timeline.stepAlong("after"),
    ArrowUp: () => timeline.stepAcross("up"),
    ArrowDown: () => timeline.stepAcross("down"),
  };
  /** The keys that are held, each with the time up to which it has been applied. @type {Map<string, number>} */
  const held = new Map();
  let frame = 0;
  const glide = () => {
    const now = performance.now();
    for (const [code, since] of [...held].filter(([, since]) => since < now)) {
      moves[code](Math.min((now - since) / 1000, TAP_SECONDS));
      held.set(code, now);
    }
    frame = held.size && requestAnimationFrame(glide);
  };
  addEventListener("keydown", (event) => {
    if (!isShortcut(event) || !listens()) return;
    const action = actions[event.key] ?? (event.target === timeline.canvas ? steps[event.key] : undefined);
    if (action) {
      event.preventDefault();
      action();
    } else if (event.code in moves && !held.has(event.code)) {
      moves[event.code](TAP_SECONDS);
      held.set(event.code, performance.now() + 1000 * TAP_SECONDS);
      frame ||= requestAnimationFrame(glide);
    }
  });
  addEventListener("keyup", (event) => held.delete(event.code));
  addEventListener("blur", () => held.clear());
}
