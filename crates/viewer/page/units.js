// Numbers and places as people read them. The numbers follow the model's `units.rs`, and are tested against its cases.

/** Rounds halves away from zero, by the same steps as the command line. @param {number} value @param {number} decimals */
function fixed(value, decimals) {
  const scale = 10 ** decimals;
  return ((Math.sign(value) * Math.round(Math.abs(value) * scale)) / scale).toFixed(decimals);
}

/** Three significant digits, in the largest unit that keeps the number at 1 or more. @param {number} value @param {string[]} units */
function scaled(value, units) {
  let unit = 0;
  for (; Math.abs(value) >= 999.5 && unit + 1 < units.length; unit++) value /= 1000;
  const size = Math.abs(value);
  return `${fixed(value, unit && Number(size < 99.95) + Number(size < 9.995))} ${units[unit]}`;
}

/** @param {number} nanos */
export const duration = (nanos) => scaled(nanos, ["ns", "µs", "ms", "s"]);

/** @param {number} amount */
export const bytes = (amount) => scaled(amount, ["B", "kB", "MB", "GB", "TB"]);

/** @param {number} number */
export const count = (number) => number.toLocaleString("en-US", { maximumFractionDigits: 1 });

/** @param {number} number @param {string} one */
export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

/** A part that is nearly none or nearly all is not rounded to that. @param {number} part @param {number} whole */
export function share(part, whole) {
  const percent = whole > 0 ? (100 * part) / whole : 0;
  if (part <= 0 || part >= whole || (percent >= 1 && percent <= 99)) return `${fixed(percent, 0)}%`;
  if (percent < 0.1) return "<0.1%";
  if (percent > 99.9) return ">99.9%";
  return `${fixed(percent, 1)}%`;
}

/** Writes a time with as many decimals as tell apart moments that lie `step` apart. @param {number} nanos */
export function moment(nanos, step = 1) {
  const decimals = Math.min(9, Math.max(0, 9 - Math.floor(Math.log10(step))));
  return `${(nanos / 1e9).toFixed(decimals).replace(/(?<=\.(?:\d{3})+)(?=\d)/g, "\u202f")} s`;
}

/** Keeps every digit before the point, and otherwise five significant ones. @param {number} value */
function digits(value) {
  const size = Math.abs(value);
  if (size === 0) return "0";
  if (!(size >= 1e-4 && size < 1e15)) return value.toExponential(4).replace("+", "");
  const decimals = Math.max(0, 4 - Math.floor(Math.log10(size)));
  return Number(fixed(value, decimals)).toLocaleString("en-US", { maximumFractionDigits: decimals });
}

/** @param {number} value @param {string | null} unit */
export function reading(value, unit) {
  if (unit === "percent") return `${value.toFixed(1)}%`;
  if (unit === "B" || unit === "bytes") return bytes(value);
  return `${digits(value)} ${unit ?? ""}`.trim();
}

/** A library's file from the root of the installed packages, and any other by its name. @param {Located} place */
export function shortPlace({ file, line }) {
  const [, inLibrary] = file?.match(/.*\/(?:site-packages|dist-packages|lib\/python[\d.]+)\/(.*)/) ?? [];
  return fullPlace({ file: inLibrary ?? file?.split("/").at(-1), line });
}

/** @param {Located} place */
export const fullPlace = ({ file, line }) => (file ? (line ? `${file}:${line}` : file) : "");

/** @param {Process} process */
export const processName = ({ rank, pid }) => (rank === null ? `Process ${pid}` : `Rank ${rank}`);

/** @param {Label} label */
export const shortName = ({ cause, short, name }) => (cause ? `${cause}: ` : "") + (short ?? name);
