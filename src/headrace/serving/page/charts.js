// Six charts of the last minute. A series is a function of a reading and one from a little earlier.

const SPAN_SECONDS = 60;
const SMOOTHING = 4; // readings between the two, since a second holds too few requests

const figures = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const plain = (value) => figures.format(value);
const perSecond = (value) => `${plain(value)}/s`;
const percent = (value) => `${(value * 100).toFixed(value > 0 && value < 0.1 ? 1 : 0)}%`;
const duration = (value) => (value < 1 ? `${plain(value * 1000)} ms` : `${plain(value)} s`);

const level = (name) => (now) => now.level(name);
const rate = (name) => (now, then) => now.rate(name, then);
const spread = (name) => ({
  median: (now, then) => now.quantile(name, 0.5, then),
  "95th percentile": (now, then) => now.quantile(name, 0.95, then),
});
const hitShare = (now, then) =>
  now.growth("prefix_cache_hits_total", then) / now.growth("prefix_cache_queries_total", then);

// A title, a format, the least that the axis reaches, and the series.
const CHARTS = [
  ["Tokens", perSecond, 10, { generated: rate("generation_tokens_total"), prompt: rate("prompt_tokens_total") }],
  ["Requests", plain, 2, { running: level("num_requests_running"), waiting: level("num_requests_waiting") }],
  ["Time to first token", duration, 0.01, spread("time_to_first_token_seconds")],
  ["Time between tokens", duration, 0.002, spread("inter_token_latency_seconds")],
  ["KV cache", percent, 0.01, { "in use": (now) => now.level("kv_cache_usage_perc") / now.caches }],
  ["Prefix cache", percent, 1, { "hit rate": hitShare }],
];

function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 4, 6, 10].find((step) => step * decade >= value * 0.999);
}

// The stretches of `points` between gaps.
function stretches(points) {
  const found = [[]];
  for (const point of points) {
    if (Number.isFinite(point.value)) found.at(-1).push(point);
    else found.push([]);
  }
  return found.filter((stretch) => stretch.length);
}

class Chart {
  constructor([title, format, least, series]) {
    Object.assign(this, { format, least, element: fromTemplate("chart") });
    this.element.querySelector("figcaption").textContent = title;
    const plot = this.element.querySelector("svg");
    this.series = Object.entries(series).map(([name, read], index) => {
      const [entry, term, value] = ["div", "dt", "dd"].map((tag) => document.createElement(tag));
      entry.className = `series-${index}`;
      term.textContent = name;
      entry.append(term, value);
      this.element.querySelector("dl").append(entry);
      const [area, trace] = ["area", "trace"].map((kind) => {
        const path = document.createElementNS(plot.namespaceURI, "path");
        path.classList.add(kind, entry.className);
        return plot.appendChild(path);
      });
      return { read, value, trace, area: index ? null : area };
    });
  }

  draw(readings) {
    const lines = this.series.map(({ read }) =>
      readings
        .map((now, index) => ({
          age: readings.at(-1).seconds - now.seconds,
          value: read(now, readings[Math.max(0, index - SMOOTHING)]),
        }))
        .filter(({ age }) => age <= SPAN_SECONDS),
    );
    const top = roundUp(Math.max(this.least, ...lines.flat().map(({ value }) => value || 0)));
    const x = ({ age }) => 100 - (100 * age) / SPAN_SECONDS;
    const through = (points) => points.map((point) => `${x(point)} ${100 - (100 * point.value) / top}`).join("L");
    this.element.querySelector(".top").textContent = this.format(top);
    this.series.forEach(({ value, trace, area }, index) => {
      const parts = stretches(lines[index]);
      value.textContent = parts.length ? this.format(parts.at(-1).at(-1).value) : "–";
      trace.setAttribute("d", parts.map((part) => `M${through(part)}h0`).join(""));
      area?.setAttribute("d", parts.map((part) => `M${through(part)}V100H${x(part[0])}Z`).join(""));
    });
  }
}
