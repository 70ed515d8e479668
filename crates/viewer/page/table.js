// A table that sorts by any column, and the columns that many have.

import { box, button, element, faint, fill } from "./dom.js";
import * as state from "./state.js";
import { count, duration, fullPlace, shortPlace } from "./units.js";

const ROWS_AT_ONCE = 200;

/** @param {string} title @param {(row: Fields) => Maybe<number>} value @param {(value: number) => string} format @returns {Column<Fields>} */
export function numberColumn(title, value, format) {
  const show = (/** @type {Fields} */ row) =>
    [value(row)].map((cell) => typeof cell === "number" && format(cell));
  return { title, isNumber: true, value, show };
}

/** @param {string} title @param {string} field */
export const timeColumn = (title, field) => numberColumn(title, (row) => row[field], duration);

/** @param {string} title @param {string} field */
export const countColumn = (title, field) => numberColumn(title, (row) => row[field], count);

/** @type {Column<Fields>} */
export const placeColumn = {
  title: "Line",
  value: shortPlace,
  show: (row) => element("span", { className: "faint place", title: fullPlace(row) }, shortPlace(row)),
};

/** Blanks come first. @param {Maybe<string | number>} a @param {Maybe<string | number>} b */
function compare(a, b) {
  if (typeof a === "number" && typeof b === "number") return a - b;
  return String(a ?? "").localeCompare(String(b ?? ""), "en", { numeric: true });
}

/**
 * @template Row
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 * @param {number} total How many there were before they were cut.
 * @param {string} [name] If it has one, the URL holds its order.
 */
export function table(columns, rows, total = rows.length, name = undefined) {
  const [body, footer] = [element("tbody"), box("more")];
  const largest = columns.map(
    ({ hasBar, value }) => hasBar && Math.max(1, ...rows.map((row) => Math.abs(Number(value(row))))),
  );
  let shown = ROWS_AT_ONCE;
  /** @param {Row} row @returns {(column: Column<Row>, index: number) => HTMLElement} */
  const cellOf = (row) => (column, index) => {
    const [value, scale] = [column.value(row), largest[index]];
    const className = column.isNumber ? "number" : column.isWide ? "wide" : "";
    const cell = element("td", { className }, column.show?.(row) ?? String(value ?? ""));
    if (column.isWide) cell.title = String(value ?? "");
    if (scale)
      cell.append(
        box("gauge", element("i", { style: { width: `${(100 * Math.abs(Number(value))) / scale}%` } })),
      );
    return cell;
  };
  const draw = () => {
    fill(
      body,
      rows.slice(0, shown).map((row) => element("tr", {}, columns.map(cellOf(row)))),
    );
    const more = button(`Show more of ${count(rows.length)}`, () => {
      shown *= 4;
      draw();
    });
    const cut =
      total > rows.length && faint(`These are the first ${count(rows.length)} of ${count(total)} rows.`);
    fill(footer, shown < rows.length ? more : cut, rows.length === 0 && faint("No rows."));
  };
  /** @param {number} index @param {boolean} descends */
  const sort = (index, descends) => {
    const { value } = columns[index];
    heads.forEach(
      (head, at) => (head.ariaSort = at === index ? (descends ? "descending" : "ascending") : null),
    );
    rows = rows.toSorted((a, b) => (descends ? -1 : 1) * compare(value(a), value(b)));
    if (name) state.set({ [`sort_${name}`]: [index, Number(descends)] });
    draw();
  };
  /** @type {HTMLElement[]} */
  const heads = columns.map(({ title, isNumber = false }, index) => {
    const turn = () => sort(index, heads[index].ariaSort ? heads[index].ariaSort === "ascending" : isNumber);
    return element(
      "th",
      { scope: "col", className: isNumber ? "number" : "" },
      button(title, turn, `Sort by ${title}`),
    );
  });
  const [index = -1, descends = 0] = state.numbers(`sort_${name}`, 2) ?? [];
  if (index in columns) sort(index, Boolean(descends));
  else draw();
  return box("table", element("table", {}, element("thead", {}, element("tr", {}, heads)), body), footer);
}
