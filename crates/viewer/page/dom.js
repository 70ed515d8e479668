// Builds elements. Strings only ever become text nodes, so no name from a trace can be markup.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<Omit<HTMLElementTagNameMap[Tag], "innerHTML" | "outerHTML" | "style">> & {style?: Partial<CSSStyleDeclaration>}} properties
 * @param {Child[]} children
 */
export function element(tag, { style, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  fill(made, children);
  return /** @type {HTMLElementTagNameMap[Tag]} */ (made);
}

/** @param {Child} child @returns {(Node | string)[]} */
const flatten = (child) => (Array.isArray(child) ? child.flatMap(flatten) : child ? [child] : []);

/** @param {Element} parent @param {Child[]} children */
export function fill(parent, ...children) {
  parent.replaceChildren(...flatten(children));
}

/** @param {string} className @param {Child[]} children */
export const box = (className, ...children) => element("div", { className }, children);

/** @param {Child[]} children */
export const faint = (...children) => element("span", { className: "faint" }, children);

/** @param {Child} label @param {() => unknown} onclick */
export const button = (label, onclick, title = "") => element("button", { onclick, title }, label);

/** @param {Child} label @param {() => unknown} onclick */
export const link = (label, onclick, title = "") =>
  element("button", { className: "link", onclick, title }, label);

/** @param {string} label @param {string[][]} options Each a value and its text. @param {(value: string) => unknown} change */
export function choice(label, options, change) {
  const made = element(
    "select",
    { ariaLabel: label },
    options.map(([value, text]) => element("option", { value }, text)),
  );
  made.onchange = () => change(made.value);
  return made;
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** Shows a message that has no place of its own on the page. @param {string} message */
export function announce(message) {
  document.querySelector(".toast")?.remove();
  const toast = element("div", { className: "toast", role: "alert" }, message);
  document.body.append(toast);
  setTimeout(() => toast.remove(), 6000);
}

/** Gives a function that awaits an answer, and never settles if a later one has been asked for by then. */
export function latestOnly() {
  let turn = 0;
  /** @template T @param {Promise<T>} answer @returns {Promise<T>} */
  return async (answer) => {
    const own = ++turn;
    const value = await answer;
    return own === turn ? value : new Promise(() => {});
  };
}

/** @param {KeyboardEvent} event */
export const isShortcut = (event) =>
  !(event.ctrlKey || event.metaKey || event.altKey) &&
  !(event.target instanceof Element && event.target.matches("input, textarea, select, dialog, dialog *"));
