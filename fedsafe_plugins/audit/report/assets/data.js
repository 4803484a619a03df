"use strict";
// Decoding what packing.py wrote.

const STATUSES = ["judged", "rejected", "lost", "idle"];
const FLAG_BELOW = 0.5;

async function readBytes(name) {
  const text = atob(document.getElementById(`part-${name}`).textContent);
  const packed = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function readJson(name) {
  return JSON.parse(new TextDecoder().decode(await readBytes(name)));
}

function clientAt(index, rank) {
  const client = Object.fromEntries(
    Object.entries(index.clients).map(([key, column]) => [key, column[rank]]),
  );
  client.updates = client.judged + client.rejected;
  client.seen = client.updates + client.lost + client.idle;
  return client;
}

async function readVerdicts(index, rank) {
  const block = index.blockStarts.findLastIndex((start) => start <= rank);
  const [planes, notes] = await Promise.all([
    readBytes(`numbers-${block}`),
    readJson(`notes-${block}`),
  ]);
  const count = planes.length / 8;
  const columns = 7 + 3 * index.defenses.length;
  const bytes = new DataView(new ArrayBuffer(8));
  const readRow = (row) =>
    Array.from({ length: columns }, (_, column) => {
      const place = column * (count / columns) + row;
      for (let byte = 0; byte < 8; byte++) bytes.setUint8(byte, planes[byte * count + place]);
      return bytes.getFloat64(0, true);
    });
  let start = 0;
  for (let other = index.blockStarts[block]; other < rank; other++) {
    start += clientAt(index, other).seen;
  }
  return Array.from({ length: clientAt(index, rank).seen }, (_, i) => {
    const [note, round, status, flagged, drilled, weight, share, ...scores] = readRow(start + i);
    return {
      round: index.rounds.number[round],
      monitored: index.rounds.monitored[round],
      skipped: index.rounds.skipped[round],
      status: STATUSES[status],
      blameless: ["lost", "idle"].includes(STATUSES[status]),
      flagged,
      drilled,
      weight,
      share,
      connection: notes[note][0],
      reasons: notes[note][1],
      scores: index.defenses.map((_, k) => {
        const [weight, value, threshold] = scores.slice(3 * k, 3 * k + 3);
        return { weight, value, threshold };
      }),
    };
  });
}
