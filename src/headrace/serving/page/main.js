// Gets in, with a key if one is needed, and then reads the metrics once a second.

const POLL_MILLISECONDS = 1000;
const RELIST_POLLS = 10; // adapters and models come and go

const charts = CHARTS.map((spec) => new Chart(spec));
const scrapes = []; // each has a Reading for each model
let models = null; // as /v1/models lists them, once it has let us in
let chartsRefused = false;

function say(text, good = false) {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").classList.toggle("good", good);
}

function show(inside) {
  byId("gate").hidden = inside;
  byId("controls").hidden = document.querySelector("main").hidden = !inside;
  byId("forget").hidden = !sessionStorage.getItem("key");
  byId(inside ? "message" : "key").focus();
}

function lock(fault = "") {
  sessionStorage.removeItem("key");
  models = null;
  chartsRefused = false;
  scrapes.length = 0;
  byId("gate-fault").textContent = fault;
  say("Locked");
  show(false);
}

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  const ids = (list) => JSON.stringify(list?.map(({ id }) => id));
  if (ids(data) !== ids(models)) {
    const chosen = byId("model").value;
    byId("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
  }
  const entering = !models;
  models = data;
  if (entering) show(true);
}

// An adapter is counted under its base, and a second name under the name listed before it.
function drawCharts() {
  const index = byId("model").selectedIndex;
  const names = [models[index]?.parent, ...models.slice(0, index + 1).map(({ id }) => id).reverse()];
  const name = names.find((each) => scrapes.at(-1)?.has(each));
  const readings = scrapes.map((scrape) => scrape.get(name)).filter(Boolean);
  for (const chart of charts) chart.draw(readings);
}

async function readMetrics() {
  try {
    const text = await (await call("metrics")).text();
    scrapes.push(parseMetrics(text, performance.now() / 1000));
    scrapes.splice(0, scrapes.length - SPAN_SECONDS - SMOOTHING - 1);
  } catch (error) {
    if (error.status !== 403) throw error;
    chartsRefused = true;
  }
}

async function refresh(relist) {
  try {
    if (relist || !models) await listModels();
    if (!chartsRefused) await readMetrics();
    if (!models) return; // the key was forgotten meanwhile
    drawCharts();
    await call("health");
    if (models) say(chartsRefused ? "Serving. This key may not read the metrics" : "Serving", true);
  } catch (error) {
    if (error.status === 401) lock(sessionStorage.getItem("key") ? "The server refused that key." : "");
    else say(error.status ? error.message : "The server does not answer");
  }
}

byId("charts").append(...charts.map(({ element }) => element));
byId("model").addEventListener("change", drawCharts);
byId("forget").addEventListener("click", () => {
  clearChat();
  lock();
});
byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  refresh(true);
});

for (let polls = 0; ; polls++) {
  if (byId("gate").hidden && !(polls && document.hidden)) await refresh(polls % RELIST_POLLS === 0);
  await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
}
