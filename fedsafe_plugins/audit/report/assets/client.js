// The list of clients, and the one that is chosen.

const MAX_MARKERS = 200;

const tone = (flagged, watched) => (flagged ? "accused" : watched ? "unusual" : "");

function clientFacts(client, verdicts) {
  const connections = new Set(verdicts.map((verdict) => verdict.connection).filter(Boolean));
  return [
    `First seen in round ${client.first_round}, last in round ${client.last_round}.`,
    client.updates
      ? `Flagged in ${whole(client.flagged)} of ${counted(client.updates, "round")} and excluded ` +
        `in ${whole(client.excluded)}; mean trust ${trustText(client.mean_trust)}.`
      : "It never sent an update, so it was never judged.",
    client.watched ? `Watched in ${counted(client.watched, "round")}, which is no accusation.` : "",
    client.lost + client.idle ? `Without blame: ${whole(client.lost)} lost, ${whole(client.idle)} idle.` : "",
    client.drilled ? `Drill: caught in ${whole(client.caught)} of ${counted(client.drilled, "round")}.` : "",
    connections.size ? `It used ${counted(connections.size, "connection")}.` : "",
  ].join(" ");
}

function verdictText({ status, blameless, flagged, monitored, skipped, share }) {
  if (blameless) return `${status}, no blame`;
  const finding = status === "rejected" ? "rejected" : flagged ? "flagged" : "";
  const cleared = status === "watched" ? "watched" : "not flagged";
  if (monitored) return finding ? `${finding}, not excluded (monitor)` : `${cleared} (monitor)`;
  const used = `${Number((100 * share).toPrecision(2))}% share`;
  const effect = skipped ? "round skipped" : share ? used : "excluded";
  return `${finding || cleared}, ${effect}`;
}

// The highest first, since those explain the score.
function signalLines(index, verdict) {
  return index.defenses.flatMap((defense, k) => {
    const scores = index.signals
      .map(([owner, name], i) => ({ owner, name, value: verdict.signals[i] }))
      .filter(({ owner, value }) => owner === k && !Number.isNaN(value))
      .sort((a, b) => b.value - a.value)
      .map(({ name, value }) => `${shortened(name, 40)} ${value}`);
    const text = `Signals of ${shortened(defense, 40)}: ${scores.join(", ")}`;
    return scores.length ? [element("bdi", { className: "quiet signals" }, text)] : [];
  });
}

function verdictRow(index, verdict, chosen) {
  const lines = verdict.reasons.map((reason) => element("bdi", {}, shortened(reason, 1000)));
  lines.push(...signalLines(index, verdict));
  if (verdict.drilled) lines.unshift(element("b", {}, "Drill: a simulated attack replaced this update."));
  if (verdict.connection) {
    lines.push(element("bdi", { className: "quiet" }, `connection ${shortened(verdict.connection, 80)}`));
  }
  return element(
    "tr",
    { className: chosen ? "chosen" : "" },
    element("td", {}, verdict.round),
    element("td", {}, verdict.blameless ? "–" : trustText(verdict.weight)),
    element("td", { className: tone(verdict.flagged, verdict.status === "watched") }, verdictText(verdict)),
    element("td", {}, ...lines),
  );
}

// Which side of a threshold is bad differs by defense, so only the verdict marks a point.
function scoreTraces(points, name, limit) {
  const along = (some, key) => ({ x: some.map((p) => p.round), y: some.map((p) => p[key]) });
  const hovertemplate = "%{y:.4~g}";
  const lone = points.length === 1;
  return [
    {
      ...along(points, "value"),
      name,
      hovertemplate,
      mode: points.length > MAX_MARKERS ? "lines" : "lines+markers",
      line: { color: color("line"), width: 1.5 },
      marker: { size: 5 },
    },
    {
      ...along(points, "threshold"),
      name: limit,
      hovertemplate,
      mode: lone ? "markers" : "lines",
      line: { color: color("ink"), width: 1.2, dash: "dash", shape: "hvh" },
      marker: { symbol: "line-ew-open", size: 24, color: color("ink") },
      visible: points.some((point) => !Number.isNaN(point.threshold)),
    },
    {
      ...along(points.filter((point) => point.weight < FLAG_BELOW), "value"),
      name: "flagged",
      hoverinfo: "skip",
      mode: "markers",
      marker: { symbol: "diamond", size: points.length > MAX_MARKERS ? 5 : 9, color: color("flagged") },
    },
  ];
}

function weightChart(title, name, scores) {
  const points = scores.map((score) => ({ ...score, value: score.weight, threshold: FLAG_BELOW }));
  const yaxis = { range: [-0.08, 1.08], tickvals: [0, FLAG_BELOW, 1] };
  return { title, yaxis, traces: scoreTraces(points, name, "flagged below") };
}

function defenseChart(defense, scores) {
  if (scores.every((score) => Number.isNaN(score.value))) {
    return weightChart(`${defense}: weight`, "weight", scores);
  }
  const numbers = scores.flatMap((s) => [s.value, s.threshold]).filter(Number.isFinite);
  const [low, high] = [Math.min, Math.max].map((pick) => numbers.reduce((a, b) => pick(a, b)));
  // One huge score would flatten the rest, and the threshold with them.
  const logarithmic = low > 0 && high > 200 * low;
  return {
    title: `${defense}: score${logarithmic ? " (log scale)" : ""}`,
    yaxis: logarithmic
      ? { type: "log", dtick: Math.ceil((Math.log10(high) - Math.log10(low)) / 5) }
      : { rangemode: low === high ? "tozero" : "normal" },
    traces: scoreTraces(scores, "score", "threshold"),
  };
}

// Blues and greens only, because orange means flagged.
const SIGNAL_COLORS = ["#1f6aa5", "#1b8a6b", "#6b4fa1", "#586372", "#69aadb"];

function signalChart(index, k, updates) {
  const traces = index.signals.flatMap(([owner, name], i) => {
    const y = updates.map(({ signals }) => signals[i]);
    const peak = y.reduce((high, value) => (value > high ? value : high), -Infinity);
    return owner === k && peak > -Infinity ? [{ name: plotlyText(shortened(name, 24)), y, peak }] : [];
  });
  // More lines can't be told apart. The table of verdicts has every signal.
  const shown = traces.sort((a, b) => b.peak - a.peak).slice(0, SIGNAL_COLORS.length);
  const which = shown.length < traces.length ? `the ${shown.length} highest signals` : "signals";
  return {
    title: `${shortened(index.defenses[k], 40)}: ${which}`,
    yaxis: { rangemode: "tozero" },
    traces: shown.map(({ name, y }, i) => ({
      name,
      x: updates.map(({ round }) => round),
      y,
      hovertemplate: "%{y:.3~g}",
      mode: y.length > MAX_MARKERS ? "lines" : "lines+markers",
      line: { color: SIGNAL_COLORS[i], width: 1.5 },
      marker: { size: 5, symbol: ["circle", "square", "triangle-up", "cross", "x"][i] },
    })),
  };
}

function clientCharts(index, verdicts) {
  const updates = verdicts.filter((verdict) => !verdict.blameless);
  const charts = updates.length ? [weightChart("Trust", "trust", updates)] : [];
  index.defenses.forEach((defense, k) => {
    const scores = updates
      .map(({ round, scores }) => ({ round, ...scores[k] }))
      .filter((score) => !Number.isNaN(score.weight));
    if (scores.length) charts.push(defenseChart(shortened(defense, 40), scores));
    const signals = signalChart(index, k, updates);
    if (signals.traces.length) charts.push(signals);
  });
  return charts;
}

class Clients {
  constructor(index) {
    this.index = index;
    this.lowerIds = index.clients.id.map((id) => id.toLowerCase());
    byId("search").oninput = () => this.list();
    byId("search").onkeydown = ({ key }) => key === "Enter" && byId("list").firstChild?.click();
    byId("only-reasons").onchange = () => this.table();
    this.list();
  }

  list() {
    const query = byId("search").value.trim().toLowerCase();
    const ranks = [...this.lowerIds.keys()].filter((rank) => this.lowerIds[rank].includes(query));
    // Or client "7" would be buried under every id that has a 7.
    const inexact = (rank) => this.lowerIds[rank] !== query;
    if (query) ranks.sort((a, b) => inexact(a) - inexact(b));
    const found = query ? `${whole(ranks.length)} found` : counted(ranks.length, "client");
    byId("list-note").textContent = `${found}, most distrusted first`;
    fillLazily(byId("list"), byId("list"), ranks, (rank) => this.entry(rank));
  }

  entry(rank) {
    const { id, flagged, watched, updates, drilled } = clientAt(this.index, rank);
    const finding = watched && !flagged ? `watched ${whole(watched)}` : `flagged ${whole(flagged)}`;
    const record = updates ? `${finding} of ${whole(updates)}` : "never judged";
    return element(
      "button",
      { type: "button", value: rank, ariaCurrent: rank === this.rank, onclick: () => this.choose(rank) },
      element("bdi", { className: "id", title: shortened(id, 300) }, shortened(id, 21)),
      element("span", { className: tone(flagged, watched) }, (drilled ? "drilled, " : "") + record),
    );
  }

  async choose(rank, round) {
    this.rank = rank;
    const verdicts = await readVerdicts(this.index, rank);
    if (this.rank !== rank) return;
    Object.assign(this, { verdicts, round });
    const client = clientAt(this.index, rank);
    for (const entry of byId("list").children) entry.ariaCurrent = Number(entry.value) === rank;
    byId("client").hidden = false;
    byId("client-id").textContent = shortened(client.id, 300);
    byId("client-facts").textContent = clientFacts(client, verdicts);
    this.table();
    await this.charts();
  }

  table() {
    const chosen = (verdict) => verdict.round === this.round;
    const all = !byId("only-reasons").checked;
    const listed = this.verdicts
      .filter((verdict) => !chosen(verdict) && (all || verdict.reasons.length || verdict.drilled))
      .reverse();
    // The round that was clicked comes first, however far back it lies.
    listed.unshift(...this.verdicts.filter(chosen));
    const table = byId("verdicts");
    const body = table.tBodies[0];
    const row = (verdict) => verdictRow(this.index, verdict, chosen(verdict));
    fillLazily(body, table.parentElement, listed, row);
    if (!listed.length) {
      const none = element("td", { colSpan: 4, className: "quiet" }, "No round has a reason.");
      body.append(element("tr", {}, none));
    }
  }

  charts() {
    const container = byId("client-charts");
    container.querySelectorAll(".js-plotly-plot").forEach((node) => Plotly.purge(node));
    const charts = clientCharts(this.index, this.verdicts);
    container.replaceChildren(
      ...charts.map(({ title }) => element("div", {}, element("h3", {}, title), element("div", {}))),
    );
    const column = { x0: this.round - 0.5, x1: this.round + 0.5, y0: 0, y1: 1, yref: "paper" };
    const look = { type: "rect", fillcolor: color("chosen"), line: { width: 0 }, layer: "below" };
    return Promise.all(
      charts.map(({ traces, yaxis }, i) =>
        plot(container.children[i].lastChild, traces, {
          height: 190,
          margin: { l: 36, r: 8, t: 26, b: 38 },
          xaxis: roundAxis(this.index),
          yaxis,
          hovermode: "x unified",
          showlegend: true,
          legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
          shapes: this.round === undefined ? [] : [{ ...column, ...look }],
        }),
      ),
    );
  }
}
