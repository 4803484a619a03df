"use strict";
// Decoding what packing.py wrote.

const FLAG_BELOW = 0.5;

async function readJson(name) {
  const text = atob(document.getElementById(`part-${name}`).textContent);
  const packed = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

function clientAt(index, rank) {
  const client = Object.fromEntries(
    Object.entries(index.clients).map(([key, column]) => [key, column[rank]]),
  );
  client.updates = client.judged + client.rejected;
  return client;
}

async function readVerdicts(index, rank) {
  const block = await readJson(`verdicts-${index.clients.block[rank]}`);
  const rows = [...block.rank.keys()].filter((row) => block.rank[row] === rank);
  return rows.map((row) => {
    const [round, status] = [block.round[row], index.statuses[block.status[row]]];
    const [connection, reasons] = block.notes[block.note[row]];
    return {
      round: index.rounds.number[round],
      monitored: index.rounds.monitored[round],
      skipped: index.rounds.skipped[round],
      status,
      blameless: ["lost", "idle"].includes(status),
      flagged: block.flagged[row],
      drilled: block.drilled[row],
      weight: block.weight[row],
      share: block.share[row],
      connection,
      reasons,
      scores: block.scores.map((columns) => {
        const [weight, value, threshold] = columns.map((column) => column[row] ?? NaN);
        return { weight, value, threshold };
      }),
      signals: block.signals.map((column) => column[row] ?? NaN),
    };
  });
}
