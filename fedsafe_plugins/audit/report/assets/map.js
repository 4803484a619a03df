// The map of trust. Rows are ranks and never ids, which plotly would take for numbers or dates.

const LABELLED_ROWS = 40;
const MARKED_COLUMNS = 60;
const MARKS = { rejected: ["×", "#fff"], watched: ["○", "#fff"], lost: ["?", "#fff"], idle: ["–", "#000"] };

function colorScale(codes) {
  const bands = [
    [codes.rejected - 0.5, codes.flagged - 0.5, "rejected", "rejected"],
    [codes.flagged - 0.5, codes.watched - 0.5, "flagged", "nearly-flagged"],
    [codes.watched - 0.5, codes.watched + 0.5, "watched", "watched"],
    [codes.watched + 0.5, codes.lost - 0.5, "barely-trusted", "trusted"],
    [codes.lost - 0.5, codes.idle - 0.5, "lost", "lost"],
    [codes.idle - 0.5, codes.idle + 0.5, "idle", "idle"],
  ];
  const [zmin, zmax] = [bands[0][0], bands.at(-1)[1]];
  const stop = (code, name) => [(code - zmin) / (zmax - zmin), color(name)];
  const colorscale = bands.flatMap(([from, to, low, high]) => [stop(from, low), stop(to, high)]);
  return { zmin, zmax, colorscale };
}

function cellText(codes, code) {
  if (code === codes.absent) return "not sampled";
  if (code === codes.rejected) return "rejected by screening";
  if (code === codes.lost) return "reply lost, no blame";
  if (code === codes.idle) return "idle, no blame";
  if (code === codes.watched) return "watched, no blame";
  const trust = (code - (code < codes.watched ? codes.flagged : codes.trust)) / 100;
  return `trust ${trust.toFixed(2)}${trust < FLAG_BELOW ? ", flagged" : ""}`;
}

// Skipped and monitored rounds, in a strip over the map.
function roundTraces({ number, skipped, monitored }) {
  const strip = { yaxis: "y2", hoverinfo: "skip" };
  const skips = [...number.keys()].filter((i) => skipped[i]);
  const traces = [];
  if (skips.length) {
    const symbol = skips.map((i) => (monitored[i] ? "triangle-down-open" : "triangle-down"));
    const [x, y] = [skips.map((i) => number[i]), skips.map(() => 0.6)];
    traces.push({ ...strip, x, y, mode: "markers", marker: { symbol, size: 9, color: color("ink") } });
  }
  if (monitored.includes(true) && monitored.includes(false)) {
    const x = number.flatMap((round) => [round - 0.5, round + 0.5]);
    const y = monitored.flatMap((on) => (on ? [0.15, 0.15] : [null, null]));
    traces.push({ ...strip, x, y, mode: "lines", line: { width: 4, color: color("monitored") } });
  }
  return traces;
}

class TrustMap {
  constructor(index, onChoose) {
    Object.assign(this, index.map, { index, onChoose, node: byId("map") });
    this.rows = this.cells.length;
    this.first = index.rounds.number[0];
    this.total = index.clients.id.length;
  }

  async show() {
    const choices = [LABELLED_ROWS, 200].filter((rows) => rows < this.rows).concat(this.rows);
    const select = byId("map-rows");
    for (const rows of choices) {
      const all = rows === this.total;
      select.add(new Option(all ? `All ${whole(rows)}` : `${whole(rows)} most distrusted`, rows));
    }
    select.hidden = choices.length === 1;
    select.value = this.rows === this.total ? this.rows : choices[0];
    select.onchange = byId("map-reset").onclick = () => this.draw(Number(select.value));
    await this.draw(Number(select.value));
    this.node.on("plotly_click", ({ points: [point] }) => {
      byId("tip").hidden = true;
      this.onChoose(point.y, this.step === 1 ? point.x : undefined);
    });
    this.node.on("plotly_hover", ({ points: [point], event }) => this.tip(point, event));
    this.node.on("plotly_unhover", () => (byId("tip").hidden = true));
    this.node.on("plotly_relayout", (change) => {
      if (!Object.keys(change).some((key) => key.includes("range") || key === "autosize")) return;
      byId("map-reset").hidden &&= "autosize" in change;
      Plotly.relayout(this.node, this.ticksInView());
    });
  }

  draw(rows) {
    const { codes, cells, step } = this;
    const columns = cells[0].length;
    const z = cells.slice(0, rows).map((row) => row.map((code) => (code === codes.absent ? null : code)));
    const x = Array.from({ length: columns + 1 }, (_, edge) => this.first - 0.5 + edge * step);
    const y = Array.from({ length: rows + 1 }, (_, edge) => edge - 0.5);
    const roomy = rows <= LABELLED_ROWS && columns <= MARKED_COLUMNS;
    const gaps = { xgap: roomy ? 1 : 0, ygap: rows <= LABELLED_ROWS ? 1 : 0 };
    const heatmap = { type: "heatmap", x, y, z, showscale: false, hoverinfo: "none" };
    const strip = roundTraces(this.index.rounds);
    const height = Math.min(rows * (rows <= 20 ? 20 : 14), LABELLED_ROWS * 14);
    const full = height + (strip.length ? 20 : 0);
    byId("map-reset").hidden = true;
    byId("map-note").textContent = [
      rows < this.total
        ? `Only the ${whole(rows)} most distrusted of ${whole(this.total)} clients; the list below has all.`
        : "Most distrusted first.",
      step > 1 ? `Each column shows the worst of ${whole(step)} rounds.` : "",
      "Click a cell for its reasons; drag to zoom.",
    ].join(" ");
    const { "yaxis.tickvals": tickvals, "yaxis.ticktext": ticktext } = this.ticks(0, rows - 1);
    return plot(
      this.node,
      [{ ...heatmap, ...gaps, ...colorScale(codes) }, ...(roomy ? this.marks(z) : []), ...strip],
      {
        height: full + 52,
        margin: { l: 24, r: 2, t: 8, b: 44 },
        xaxis: roundAxis(this.index),
        yaxis: {
          tickmode: "array",
          tickvals,
          ticktext,
          range: [rows - 0.5, -0.5],
          domain: [0, height / full],
          showgrid: false,
        },
        yaxis2: { domain: [height / full, 1], range: [0, 1], visible: false, fixedrange: true },
      },
      false,
    );
  }

  // Where there is room, a status doesn't rest on its colour alone.
  marks(z) {
    return Object.entries(MARKS).map(([status, [text, color]]) => {
      const places = z.flatMap((cells, row) =>
        cells.flatMap((code, column) => (code === this.codes[status] ? [[column, row]] : [])),
      );
      const x = places.map(([column]) => this.first + column);
      const y = places.map(([, row]) => row);
      return { x, y, text, mode: "text", textfont: { color }, hoverinfo: "skip" };
    });
  }

  ticksInView() {
    const [bottom, top] = this.node.layout.yaxis.range;
    return this.ticks(Math.max(0, Math.ceil(top)), Math.min(this.rows - 1, Math.floor(bottom)));
  }

  // Ids while each row has room for one, and otherwise places in the order of distrust.
  ticks(top, bottom) {
    const ranks = Array.from({ length: Math.max(0, bottom - top + 1) }, (_, i) => top + i);
    const every = ranks.length <= LABELLED_ROWS ? 1 : ranks.length <= 200 ? 20 : 100;
    const shown = ranks.filter((rank) => rank === 0 || (rank + 1) % every === 0);
    const { id, drilled } = this.index.clients;
    const width = this.node.clientWidth < 500 ? 11 : 24;
    const label = (rank) =>
      every > 1
        ? `rank ${rank + 1}`
        : plotlyText(shortened(id[rank], width)) + (drilled[rank] ? " <b>drilled</b>" : "");
    return { "yaxis.tickvals": shown, "yaxis.ticktext": shown.map(label) };
  }

  tip(point, event) {
    const [row, column] = point.pointIndex;
    const start = this.first + column * this.step;
    const rounds = this.step > 1 ? `Rounds ${start} to ${start + this.step - 1}` : `Round ${start}`;
    const verdict = cellText(this.codes, this.cells[row][column]);
    const tip = byId("tip");
    tip.replaceChildren(
      element("bdi", { className: "id" }, shortened(this.index.clients.id[row], 80)),
      element("div", {}, `${rounds}: ${verdict}`),
    );
    tip.hidden = false;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - 290))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  }
}
