// Prometheus's text format, and the sums that turn two scrapes into a point on a chart.

const SAMPLE = /^vllm:(\w+)\{(.*)\} (\S+)$/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

class Reading {
  levels = new Map(); // by name, summed over any other labels
  buckets = new Map(); // by name, then by upper bound in order; summed likewise
  caches = 0; // a Ray cluster reports one for each replica

  constructor(seconds) {
    this.seconds = seconds;
  }

  level(name) {
    return this.levels.get(name) ?? 0;
  }

  // A counter that has fallen was reset.
  growth(name, earlier) {
    return Math.max(0, this.level(name) - earlier.level(name));
  }

  rate(name, earlier) {
    return this.growth(name, earlier) / (this.seconds - earlier.seconds);
  }

  // Of what was observed since `earlier`, or NaN if nothing was. It interpolates as Prometheus does.
  quantile(name, share, earlier) {
    const before = earlier.buckets.get(name);
    const grown = [...(this.buckets.get(name) ?? [])].map(([top, n]) => [top, n - (before?.get(top) ?? 0)]);
    const rank = share * grown.at(-1)?.[1];
    if (!(rank > 0)) return NaN;
    const at = grown.findIndex(([, count]) => count >= rank);
    const [[low, below], [high, upTo]] = [grown[at - 1] ?? [0, 0], grown[at]];
    return high === Infinity ? low : low + ((high - low) * (rank - below)) / (upTo - below);
  }
}

// A Reading for each model's name.
function parseMetrics(text, seconds) {
  const models = new Map();
  for (const line of text.split("\n")) {
    const [, name, listed, value] = SAMPLE.exec(line) ?? [];
    if (!name) continue;
    const labels = Object.fromEntries([...listed.matchAll(LABEL)].map((found) => found.slice(1)));
    const model = labels.model_name.replace(/\\(.)/g, (_, sign) => (sign === "n" ? "\n" : sign));
    if (!models.has(model)) models.set(model, new Reading(seconds));
    const reading = models.get(model);
    if (labels.le) {
      const histogram = name.replace(/_bucket$/, "");
      if (!reading.buckets.has(histogram)) reading.buckets.set(histogram, new Map());
      const [counts, top] = [reading.buckets.get(histogram), Number(labels.le.replace("Inf", "Infinity"))];
      counts.set(top, (counts.get(top) ?? 0) + Number(value));
    } else {
      reading.levels.set(name, reading.level(name) + Number(value));
      if (name === "kv_cache_usage_perc") reading.caches += 1;
    }
  }
  return models;
}
