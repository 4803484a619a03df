// Putting the page together.

function roundChart(index, id, trace, tint, yaxis) {
  const x = index.rounds.number;
  const look =
    x.length > MAX_MARKERS
      ? { mode: "lines", line: { color: color(tint), width: 1, shape: "hvh" } }
      : { type: "bar", marker: { color: color(tint) } };
  return plot(byId(id), [{ x, ...look, ...trace }], {
    xaxis: roundAxis(index),
    yaxis: { rangemode: "tozero", ...yaxis },
    hovermode: "x",
  });
}

function roundCharts(index) {
  const { updates, seconds } = index.rounds;
  const countChart = (kind) => {
    const y = index.rounds[kind];
    const hovertemplate = `%{y} of %{customdata} ${kind}<extra></extra>`;
    const yaxis = y.every((count) => count < 5) ? { dtick: 1, range: [0, 4.2] } : {};
    return roundChart(index, kind, { y, customdata: updates, hovertemplate }, kind, yaxis);
  };
  return [
    countChart("flagged"),
    countChart("watched"),
    roundChart(index, "seconds", { y: seconds, hovertemplate: "%{y:.3~s}s<extra></extra>" }, "line",
      { tickformat: "~s", ticksuffix: "s" }),
  ];
}

async function main() {
  const index = await readJson("index");
  const clients = new Clients(index);
  if (index.map.cells.length) {
    const map = new TrustMap(index, async (rank, round) => {
      await clients.choose(rank, round);
      byId("client").scrollIntoView({ block: "nearest" });
    });
    await map.show();
    await clients.choose(0);
  } else {
    byId("map-note").textContent = "No client has replied yet.";
  }
  await Promise.all(roundCharts(index));
  document.body.dataset.ready = "true";
}

main().catch((error) => {
  byId("failure").hidden = false;
  byId("failure").textContent = `The charts failed to load (${error}). Try a current browser.`;
  throw error;
});
