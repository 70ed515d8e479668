// Stands in for the server in a report, from one picture of the whole trace.

/** @param {Label} label @param {string} text In lower case. */
export const mentions = ({ name, cause, file }, text) =>
  (cause ? [cause] : [name, file]).some((word) => word?.toLowerCase().includes(text));

/** @param {Position} a @param {Position} b */
const order = (a, b) => a.start_ns - b.start_ns || a.lane - b.lane || a.level - b.level;

/** @implements {Source} */
export class Snapshot {
  server = null;

  /** @param {{overview: Overview, picture: Picture, flames: Flames}} data */
  constructor(data) {
    const { from_ns, step_ns, rows } = data.picture;
    this.data = data;
    this.overview = data.overview;
    /** @param {Strip} strip @param {number[]} extent */
    const item = ({ lane, level }, [start, length, label], scale = 1) => {
      const start_ns = from_ns + start * scale;
      return { lane, level, start_ns, end_ns: start_ns + length * scale, label, isCrowd: scale > 1 };
    };
    this.items = rows
      .flatMap((strip) => [
        strip.slices.map((slice) => item(strip, slice)),
        strip.crowds.map((crowd) => item(strip, crowd, step_ns)),
      ])
      .flat()
      .sort(order);
  }

  async picture() {
    return this.data.picture;
  }

  async flames() {
    return this.data.flames;
  }

  /** @type {Source["pick"]} */
  async pick(lane, level, time, reach) {
    const row = this.items.filter((item) => item.lane === lane && item.level === level);
    /** @param {number} reach */
    const near = (reach) =>
      row.findLast((item) => item.start_ns <= time + reach && item.end_ns >= time - reach);
    return this.#describe(near(0) ?? near(reach));
  }

  /** @type {Source["find"]} */
  async find({ text, kinds, ...exact }, goal, from) {
    const wanted = Object.entries(exact).filter(([, value]) => value !== undefined && value !== null);
    const found = this.items.filter((item) => {
      const [label, { process, device }] = [
        this.data.picture.labels[item.label],
        this.overview.lanes[item.lane],
      ];
      /** @type {Fields} */
      const fields = { ...label, ...item, process, device };
      const isOfKind = kinds?.split(",").includes(label.kind) ?? true;
      return (
        isOfKind &&
        wanted.every(([name, value]) => fields[name] === value) &&
        (!text || mentions(label, text.toLowerCase()))
      );
    });
    if (from && goal === "after") return this.#describe(found.find((item) => order(item, from) > 0));
    if (from && goal === "before") return this.#describe(found.findLast((item) => order(item, from) < 0));
    /** @param {typeof found[0]} item */
    const length = (item) => (item.isCrowd ? 0 : item.end_ns - item.start_ns);
    return this.#describe(found.sort((a, b) => length(b) - length(a))[0]);
  }

  /** @param {Snapshot["items"][0] | undefined} item @returns {Selected | null} */
  #describe(item) {
    if (!item) return null;
    const nests = ["thread", "samples"].includes(this.overview.lanes[item.lane].kind);
    const above = this.items.filter((other) => nests && other.lane === item.lane && other.level < item.level);
    return {
      item,
      stack: above.filter((other) => other.start_ns <= item.start_ns && other.end_ns >= item.end_ns),
      arguments: item.isCrowd
        ? [["note", "These are the times of a run of short events, of which this is the longest."]]
        : [],
      labels: this.data.picture.labels,
      unfinished: false,
      reading: null,
      launch_ns: null,
      ops: [],
    };
  }
}
