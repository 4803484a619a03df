// What the parts of the page share. A client's text reaches the page only as a text node, or
// through plotlyText.

const byId = (id) => document.getElementById(id);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
// A flagged 0.499 must not read as 0.50.
const trustText = (trust) => Math.min(trust, trust < FLAG_BELOW ? 0.49 : 1).toFixed(2);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function shortened(text, limit) {
  const chars = [...text];
  if (chars.length <= limit) return text;
  const half = Math.floor((limit - 1) / 2);
  return `${chars.slice(0, half).join("")}…${chars.slice(-half).join("")}`;
}

// Plotly reads tags and entities in its labels.
function plotlyText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// Long lists grow as they are scrolled.
function fillLazily(container, scroller, items, render) {
  let shown = 0;
  const more = () => container.append(...items.slice(shown, (shown += 100)).map(render));
  container.replaceChildren();
  scroller.scrollTop = 0;
  more();
  scroller.onscroll = () => {
    if (scroller.scrollTop + 2 * scroller.clientHeight > scroller.scrollHeight) more();
  };
}

function roundAxis(index) {
  const [first, last] = [index.rounds.number[0], index.rounds.number.at(-1)];
  return {
    title: { text: "round", standoff: 4, font: { size: 12 } },
    range: [first - 0.5, last + 0.5],
    tickformat: "d",
    dtick: last - first < 6 ? 1 : undefined,
    showgrid: false,
    zeroline: false,
  };
}

function plot(node, traces, layout, doubleClick = "reset") {
  return Plotly.react(
    node,
    traces,
    {
      height: 180,
      margin: { l: 44, r: 8, t: 8, b: 38 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: color("quiet") },
      showlegend: false,
      ...layout,
      yaxis: {
        gridcolor: color("rule"),
        zeroline: false,
        automargin: true,
        ticks: "outside",
        ticklen: 4,
        tickcolor: "#fff",
        ...layout.yaxis,
      },
    },
    { displayModeBar: false, responsive: true, showTips: false, typesetMath: false, doubleClick },
  );
}
