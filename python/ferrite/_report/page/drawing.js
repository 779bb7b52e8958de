// A graph from top to bottom in the order that it runs, so that a capture segment is one band and
// the drawing grows only in length. Each step's results travel down a lane to their readers.

const ROW = 24;
const WIDEST_LANES = 130;
const LETTER = 7.3;
const TIME_WIDTH = 130;

function lanesOf(readers) {
  const busyUntil = [];
  return readers.map((own, index) => {
    if (own.length === 0) return 0;
    let lane = busyUntil.findIndex((until) => until <= index);
    if (lane < 0) lane = busyUntil.length;
    busyUntil[lane] = own.at(-1);
    return lane;
  });
}

function clipped(text, width) {
  const letters = Math.max(Math.floor(width / LETTER), 0);
  return text.length > letters ? `${text.slice(0, Math.max(letters - 1, 0))}…` : text;
}

function bandsOf(graph, tops, width) {
  return graph.segments.filter(({ begin, end }) => begin < end).map(({ begin, end, cuts }) => {
    const label = cuts.length > 0
      ? `launched: ${cuts.map(({ op, reason }) => `${op}: ${reason}`).join("; ")}`
      : `captured: ${counted(end - begin, "step")} in one replay`;
    const y = tops[begin] - ROW;
    return svg("g", { class: `segment ${cuts.length > 0 ? "launched" : "captured"}` },
      svg("title", {}, label),
      svg("rect", { x: 0, y, width, height: tops[end - 1] + ROW - y - 1, rx: 5 }),
      svg("text", { class: "faint", x: 8, y: y + 16 }, clipped(label, width - 16)));
  });
}

function drawingOf(number, filter, width) {
  const graph = report.graphs[number];
  const readers = graph.steps.map(() => []);
  graph.steps.forEach((step, index) => step.after.forEach((earlier) => readers[earlier].push(index)));
  const lanes = lanesOf(readers);
  const laneCount = lanes.reduce((a, b) => Math.max(a, b), 0) + 1;
  const gap = Math.min(10, WIDEST_LANES / laneCount);
  const left = 14 + gap * laneCount;
  const starts = new Set(graph.segments.map(({ begin }) => begin));
  let height = 0;
  const tops = graph.steps.map((_, index) => (height += starts.has(index) ? 2 * ROW : ROW) - ROW);
  const slowest = graph.steps.reduce((most, step) => Math.max(most, step.seconds ?? 0), 0);
  const right = width - (slowest > 0 ? TIME_WIDTH : 0);

  const edges = readers.flatMap((own, from) => own.map((to) => {
    const x = left - 6 - gap * lanes[from];
    const d = `M${left} ${tops[from] + 15}H${x}V${tops[to] + 7}H${left}`;
    return svg("path", { class: "edge", d, "data-from": from, "data-to": to });
  }));
  const rows = graph.steps.map((step, index) => {
    const name = clipped(step.name, right - left - 20);
    const box = name.length * LETTER + 14;
    const place = step.lines.length > 0 ? placeAndCode(step.lines.at(-1)).join(" ") : "";
    const choose = () => select(number, index, false);
    return svg("g", {
        class: `step ${step.kind}${matches(step, filter) ? "" : " dimmed"}`,
        transform: `translate(0 ${tops[index]})`, "data-step": index, tabindex: 0, role: "button",
        click: choose, keydown: (event) => event.key === "Enter" && choose(),
      },
      svg("rect", { class: "row", x: left, width: width - left, height: ROW }),
      svg("rect", { class: "box", x: left, y: 1, width: box, height: ROW - 4, rx: 4 }),
      svg("text", { x: left + 7, y: 15 }, name),
      svg("text", { class: "faint", x: left + box + 8, y: 15 }, clipped(place, right - left - box - 16)),
      step.seconds !== null && [
        svg("rect", { class: "time", x: width - 56, y: 6, height: 10, width: (52 * step.seconds) / slowest || 0 }),
        svg("text", { x: width - 60, y: 15, "text-anchor": "end" }, duration(step.seconds)),
      ]);
  });
  return svg("svg", { width, height }, bandsOf(graph, tops, width), svg("g", {}, edges), rows);
}

function graphView(state, width) {
  if (report.graphs.length === 0) return html("p", {}, "No graph was compiled with Ferrite.");
  const change = (event) => show({ graph: event.target.selectedIndex, step: null });
  const chooser = html("select", { "aria-label": "Graph", change }, report.graphs.map((graph, index) =>
    html("option", {}, `Graph ${index + 1} of ${report.graphs.length}: ` +
      `${counted(graph.operator_count, "operator")} in ${counted(graph.steps.length, "step")}`)));
  chooser.selectedIndex = state.graph;
  const legend = Object.entries(KINDS).map(([kind, name]) => html("span", { class: `tag ${kind}` }, name));
  return [html("div", { class: "tools" }, chooser, legend), drawingOf(state.graph, state.filter, width)];
}
