// The panel for a selected range of time.

import { swatch } from "./colours.js";
import { box, element, faint, fill, link, messageOf } from "./dom.js";
import * as state from "./state.js";
import { countColumn, placeColumn, table, timeColumn } from "./table.js";
import { duration, moment, processName, share, shortName } from "./units.js";

const MAX_DEVICES_NAMED = 3;

/** @param {import("./timeline.js").Timeline} timeline @param {Interval} range */
export function rangePanel(timeline, [from, to]) {
  const { server } = timeline.source;
  const title = element("h2", {}, duration(to - from), " ", faint(`from ${moment(from)}`), " ");
  const body = box(
    "scrolls",
    faint(server ? "Summing up…" : "The statistics of a range need `lanescope view`."),
  );
  server?.statistics([from, to]).then(
    ({ rows, row_count, devices, labels }) => {
      devices.sort((a, b) => a.busy_ns - b.busy_ns);
      for (const { process, device, busy_ns } of devices.slice(0, MAX_DEVICES_NAMED)) {
        const owner = timeline.lanes.processes.get(process);
        const name = `Device ${device}${owner && timeline.lanes.processes.size > 1 ? ` of ${processName(owner).toLowerCase()}` : ""}`;
        title.append(element("span", { className: "tag" }, `${name} busy ${share(busy_ns, to - from)}`));
      }
      if (devices.length > MAX_DEVICES_NAMED)
        title.append(faint(`and ${devices.length - MAX_DEVICES_NAMED} that were no less busy `));
      title.append(
        link("Flame graph of this range", () =>
          state.go({ tab: "flame", scope: "range", frame: null, process: null }),
        ),
      );
      const totals = rows.map(([id, total]) => ({ ...labels[id], ...total }));
      /** @param {Label} label */
      const goToLongest = ({ kind, name, cause, file, line }) =>
        timeline.select(
          server.find({ kinds: kind, name, cause: cause ?? undefined, file, line, from, to }, "longest"),
          "follow",
        );
      /** @type {Column<typeof totals[0]>[]} */
      const columns = [
        {
          title: "Name",
          isWide: true,
          value: shortName,
          show: (row) => [swatch(row), link(shortName(row), () => goToLongest(row), row.name)],
        },
        { title: "Kind", value: (row) => row.kind },
        placeColumn,
        countColumn("Count", "count"),
        { ...timeColumn("Self", "self_ns"), hasBar: true },
        timeColumn("Total", "total_ns"),
        timeColumn("Longest", "max_ns"),
      ];
      fill(body, table(columns, totals, row_count));
    },
    (error) => fill(body, messageOf(error)),
  );
  return [title, body];
}
