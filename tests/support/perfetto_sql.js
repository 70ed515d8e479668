// Runs queries in Perfetto's own trace processor, built for WebAssembly, and prints each result as JSON rows.
//
//     node perfetto_sql.js ENGINE_FOLDER TRACE SQL...
//
// ENGINE_FOLDER holds engine_bundle.js and its .wasm files, as Perfetto's web UI ships them.
import fs from "node:fs";
import path from "node:path";
import vm from "node:vm";

const [engineFolder, trace, ...queries] = process.argv.slice(2);
const readEngineFile = (name) => fs.readFileSync(path.join(engineFolder, path.basename(name)));

function varint(value) {
  const bytes = [];
  for (; value > 127; value = Math.floor(value / 128)) bytes.push((value % 128) | 128);
  return Buffer.from([...bytes, value]);
}

const numberField = (field, value) => Buffer.concat([varint(field * 8), varint(value)]);
const bytesField = (field, bytes) => Buffer.concat([varint(field * 8 + 2), varint(bytes.length), bytes]);

class Reader {
  offset = 0;

  constructor(bytes) {
    this.bytes = bytes;
  }

  get done() {
    return this.offset >= this.bytes.length;
  }

  varint() {
    for (let value = 0n, shift = 0n; ; shift += 7n) {
      const byte = this.bytes[this.offset++];
      value |= BigInt(byte & 127) << shift;
      if (byte < 128) return value;
    }
  }

  take(length) {
    return this.bytes.subarray(this.offset, (this.offset += length));
  }
}

/** Every value of one field of a protobuf message. */
function values(message, wanted) {
  const found = [];
  for (const reader = new Reader(message); !reader.done; ) {
    const key = Number(reader.varint());
    const wireType = key & 7;
    const value = wireType === 0 ? reader.varint() : reader.take({ 1: 8, 5: 4 }[wireType] ?? Number(reader.varint()));
    if (key >> 3 === wanted) found.push(value);
  }
  return found;
}

/** The bundle expects to be a web worker that can fetch files. */
async function startEngine() {
  class XMLHttpRequest {
    status = 200;
    open(_method, url) {
      this.response = new Uint8Array(readEngineFile(url)).buffer;
    }
    send() {}
  }
  const quiet = { log() {}, warn() {}, assert() {}, error: console.error };
  const worker = { XMLHttpRequest, console: quiet, WorkerGlobalScope: class {}, importScripts() {} };
  Object.assign(worker, { TextDecoder, TextEncoder, URL, Uint8Array, performance, setTimeout, clearTimeout, crypto });
  Object.assign(worker, { self: worker, location: { href: "file:///engine_bundle.js" } });
  vm.runInContext(readEngineFile("engine_bundle.js").toString(), vm.createContext(worker));
  await new Promise(setImmediate);

  const replies = [];
  const port = { postMessage: (bytes) => replies.push(Buffer.from(bytes)) };
  worker.onmessage({ data: port });
  let sequence = 0;
  return (method, argument, resultField) => {
    const request = Buffer.concat([numberField(1, sequence++), numberField(2, method), argument]);
    port.onmessage({ data: new Uint8Array(bytesField(1, request)) });
    const responses = values(Buffer.concat(replies.splice(0)), 1);
    const result = Buffer.concat(responses.flatMap((response) => values(response, resultField)));
    const errors = [...responses.flatMap((response) => values(response, 5)), ...values(result, 2)];
    if (errors.some((error) => error.length)) throw Error(errors.join());
    return result;
  };
}

/** A batch lists the type of each cell, and keeps the values of each type together. */
function cells(batch) {
  const [types, integers, reals, texts] = [1, 2, 3, 5].map((field) => Buffer.concat(values(batch, field)));
  const [integerReader, realReader] = [new Reader(integers), new Reader(reals)];
  const textReader = texts.toString().split("\0").values();
  const read = {
    1: () => null,
    2: () => Number(BigInt.asIntN(64, integerReader.varint())),
    3: () => realReader.take(8).readDoubleLE(),
    4: () => textReader.next().value,
  };
  return [...types].map((type) => read[type]());
}

const [APPEND_DATA, FINISH_DATA, QUERY] = [1, 2, 3];
const call = await startEngine();
// In pieces, as the web UI does.
for await (const piece of fs.createReadStream(trace, { highWaterMark: 32 << 20 })) {
  call(APPEND_DATA, bytesField(101, piece), 201);
}
call(FINISH_DATA, Buffer.alloc(0), 212);
for (const sql of queries) {
  const result = call(QUERY, bytesField(103, bytesField(1, Buffer.from(sql))), 203);
  const [width, all] = [values(result, 1).length, values(result, 3).flatMap(cells)];
  const rows = Array.from({ length: all.length / width }, (_, row) => all.slice(row * width, (row + 1) * width));
  console.log(JSON.stringify(rows));
}
