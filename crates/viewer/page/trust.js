// Losses and crashes, as the alerts that stand beside an answer.

import { element, faint } from "./dom.js";
import { count } from "./units.js";

const MAX_DOUBTS = 3;

/** @param {string} title @param {Child[]} text */
export const alert = (title, ...text) =>
  element("p", { className: "alert" }, element("b", {}, title), " ", text);

/** @param {Loss} loss */
export const lossText = ({ reason, count: times }) => (times > 1 ? `${reason} (×${count(times)})` : reason);

/** The losses that put an answer in doubt. @param {Loss[]} losses */
export const doubts = (losses) =>
  losses
    .slice(0, MAX_DOUBTS)
    .map((loss) => alert("In doubt", lossText(loss), loss.fix && faint(` Fix: ${loss.fix}`)));

/** Names the process that failed first, if any did. @param {Failure[]} failures */
export function crash([first, ...others]) {
  if (!first) return null;
  const { rank, process, command, exit, exception } = first;
  const who = rank !== null ? `Rank ${rank}` : process === 0 ? "The program" : command;
  const how = exit === null ? "was killed" : `failed with status ${exit}`;
  const more = others.length > 0 ? ` (${count(others.length)} more failed later)` : "";
  const place = exception?.file ? ` at ${exception.file}:${exception.line}` : "";
  const message = exception?.message ? `: ${exception.message}` : ".";
  const raised = exception ? ` Uncaught ${exception.name}${place}${message}` : "";
  return alert(
    exit === null || exit > 128 ? "Crash" : "Failure",
    `${who} ${how}${more}, so the run may be cut short.${raised}`,
  );
}
