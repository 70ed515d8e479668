// What the server sends. Times are nanoseconds from the trace's start.

type Maybe<T> = T | null | undefined;
type Child = Maybe<Node | string | false> | Child[];
type Interval = [from: number, to: number];

interface Located {
  file?: string | null;
  line?: number | null;
}

interface Label extends Located {
  kind: string;
  name: string;
  short?: string;
  library?: boolean;
  cause?: string | null;
}
type Legend = Record<number, Label>;

interface Lane {
  process: number;
  kind: "idle" | "stream" | "causes" | "thread" | "ranges" | "samples" | "counter";
  name: string;
  levels: number;
  device: string | null;
  unit: string | null;
  readings: [least: number, greatest: number] | null;
}

interface Process {
  process: number;
  host: string;
  pid: number;
  rank: number | null;
  command: string;
  exit: number | null;
}

interface Blamed extends Located {
  where: string;
  idle_ns: number;
}

interface CauseTime extends Blamed {
  cause: string;
  advice: string;
  places: Blamed[];
}

interface Loss {
  process: number | null;
  code: string;
  severity: "info" | "warning" | "error";
  reason: string;
  count: number;
  fix: string | null;
}

interface Failure {
  process: number;
  rank: number | null;
  command: string;
  exit: number | null;
  exception: { name: string; message: string; file: string | null; line: number | null } | null;
}

interface DeviceIdle {
  process: number;
  rank: number | null;
  device: string;
  name: string | null;
  steady_span_ns: number;
  steady_idle_ns: number;
  steps: number | null;
  well_fed: boolean;
  doubts: Loss[];
  causes: CauseTime[];
}

interface HostTime {
  process: number;
  rank: number | null;
  command: string;
  span_ns: number;
  doubts: Loss[];
  causes: CauseTime[];
}

/** A row of `report --json`, `why --json` or `diff --json`. Each list has fields of its own. */
type Fields = Record<string, any>;

interface Overview {
  zero_ns: number;
  start_ns: number;
  end_ns: number;
  summary: Record<string, Fields[]> &
    Record<"duration_ns" | "threads" | "spans" | "device_ops" | "samples", number>;
  /** The lengths of the summary's lists, before they were cut. */
  row_counts: Record<string, number>;
  why: {
    devices: DeviceIdle[];
    hosts: HostTime[];
    ranks: Fields[];
    straggler: { rank: number; late_ns: number; doing: Fields[] } | null;
    absences: Fields[];
    rank_doubts: Loss[];
    notes: string[];
  };
  /** There is one for each reason, the most severe first. */
  losses: Loss[];
  /** How many devices or hosts `why` had, before it was cut. */
  explained: number;
  undrawn: number;
  /** What an HTML report had no room for. */
  left_out?: { lanes: number; levels: number };
  processes: Process[];
  lanes: Lane[];
}

interface Strip {
  lane: number;
  level: number;
  slices: [start: number, duration: number, label: number][];
  crowds: [step: number, steps: number, label: number, eighthsFilled: number][];
  readings: [step: number, steps: number, least: number, greatest: number][];
}

interface Picture {
  from_ns: number;
  step_ns: number;
  rows: Strip[];
  labels: Legend;
}

interface Item {
  lane: number;
  level: number;
  start_ns: number;
  end_ns: number;
  label: number;
}

interface Selected {
  item: Item;
  unfinished: boolean;
  reading: number | null;
  arguments: [name: string, value: string][];
  launch_ns: number | null;
  stack: Item[];
  ops: Item[];
  labels: Legend;
}

interface Filter extends Located {
  text?: string;
  name?: string;
  kinds?: string;
  cause?: string;
  process?: number;
  device?: string;
  lane?: number;
  level?: number;
  /** The name of a row of a diff. */
  alike?: string;
  from?: number;
  to?: number;
}

type Position = Pick<Item, "lane" | "level" | "start_ns">;
type FlameNode = [parent: number, label: number, total: number, count: number];

interface Flames {
  calls: FlameNode[];
  samples: FlameNode[];
  labels: Legend;
}

interface Statistics {
  rows: [label: number, Record<"count" | "total_ns" | "self_ns" | "max_ns", number>][];
  row_count: number;
  devices: { process: number; device: string; busy_ns: number }[];
  labels: Legend;
}

interface Excerpt {
  path: string;
  first_line: number;
  lines: string[];
}

interface Answer {
  columns: string[];
  rows: (string | number | null | { digits: string })[][];
  is_cut: boolean;
}

interface Session {
  titles: string[];
  difference: Fields | null;
  tables: [name: string, columns: string[]][];
}

/** What both the server and a report's snapshot can tell. */
interface Source {
  overview: Overview;
  /** `rows` has lanes, each with its first level and the one after its last. */
  picture(window: Interval, pixels: number, rows: [number, number, number][]): Promise<Picture>;
  pick(lane: number, level: number, time: number, reach: number): Promise<Selected | null>;
  find(filter: Filter, goal: "longest" | "after" | "before", from?: Position): Promise<Selected | null>;
  flames(window?: Interval, process?: number): Promise<Flames>;
  /** What only the server can tell. A report has none. */
  server: import("./server.js").Server | null;
}

interface View {
  element: HTMLElement;
  /** Called whenever it comes into sight, and when the URL changes. */
  show?(): void | Promise<void>;
}

/** Goes to the longest item that a filter matches, or to a process and perhaps a range of its time. */
type GoTo = (goal: Filter | { top: number; range?: Interval }) => void;

interface Column<Row> {
  title: string;
  value(row: Row): Maybe<string | number>;
  /** Without this, the value is shown as it is. */
  show?(row: Row): Child;
  isNumber?: boolean;
  /** The column takes the width that the others leave, and is cut to it. */
  isWide?: boolean;
  hasBar?: boolean;
}
