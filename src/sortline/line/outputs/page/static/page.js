// Names come from users, so they reach the page only as textContent.

const STATE_MS = 500;
const PICTURE_MS = 200;
const TIMEOUT_MS = 3000;
const TITLES = {
  ok: "Running",
  dark: "Too dark",
  bright: "Too bright",
  blurred: "Blurred",
  frozen: "Picture frozen",
  lost: "Camera lost",
  behind: "Falling behind",
  "no-overlap": "Frames do not overlap",
  unfamiliar: "Unfamiliar items",
  starting: "Starting",
  stalled: "Stalled",
  offline: "No connection",
};
const MESSAGES = {
  ok: "",
  starting: "Waiting for the first frame.",
  stalled: "Sortline is not looking at any frames.",
  offline: "Sortline has stopped, or cannot be reached. The figures below are old.",
};
const REASONS = { class: "defect", anomaly: "unusual" };
const LOSSES = { modbus: "Not ejected", mqtt: "Events lost", capture: "Frames not kept" };

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
const withText = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
const whole = (value) => (value === null ? "–" : Math.round(value).toLocaleString());
const percent = (share) => (Number.isFinite(share) ? `${(100 * share).toFixed(1)}%` : "–");
const request = (path, options) => fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS), ...options });
let cards = new Map();

function showHealth(state, message, faults) {
  const healthyLevel = faults.length ? "warning" : "good";
  document.body.dataset.level = { ok: healthyLevel, starting: "waiting" }[state] ?? "bad";
  document.body.dataset.stale = ["offline", "stalled"].includes(state);
  byId("state").textContent = state === "ok" && faults.length ? "Output fault" : (TITLES[state] ?? state);
  byId("message").textContent = MESSAGES[state] ?? message;
  document.title = `${byId("state").textContent} – Sortline`;
  byId("faults").replaceChildren(...faults.map((fault) => withText("li", fault)));
}

function classRow({ name, colour, items }, total) {
  const row = fromTemplate("class-row");
  row.querySelector("i").style.background = colour;
  row.querySelector("bdi").textContent = name;
  row.querySelector(".count").textContent = whole(items);
  row.querySelector(".share").textContent = percent(items / total);
  return row;
}

function rejectCard(reject) {
  const card = fromTemplate("reject-card");
  card.querySelector("img").src = `rejects/${reject.number}.jpg?${reject.time}`;
  card.querySelector("b").textContent = reject.reasons.map((reason) => REASONS[reason] ?? reason).join(", ");
  card.querySelector("bdi").textContent = reject.name;
  if (reject.length_mm !== null) {
    card.querySelector(".size").textContent = `${reject.length_mm.toFixed(1)} × ${reject.width_mm.toFixed(1)} mm`;
  }
  card.querySelector(".time").textContent = new Date(1000 * reject.time).toLocaleTimeString();
  return card;
}

function details({ rates, impurities, outputs }) {
  const parts = [`Frames a second: ${whole(rates.fps)}`, `Impurities: ${whole(impurities)}`];
  for (const [output, words] of Object.entries(LOSSES)) {
    if (outputs[output]?.lost) parts.push(`${words}: ${whole(outputs[output].lost)}`);
  }
  if (outputs.capture) parts.push(`Frames kept: ${whole(outputs.capture.kept)}`);
  return parts.map((part) => withText("span", part));
}

function show(line) {
  showHealth(line.state, line.message, line.faults);
  byId("lot").hidden = line.lot === null;
  byId("lot-name").textContent = line.lot;
  byId("items-per-minute").textContent = whole(line.rates.items_per_minute);
  byId("rejected-share").textContent = percent(line.rates.rejected_share);
  byId("items").textContent = whole(line.items);
  byId("rejected").textContent = whole(line.rejected);
  byId("classes").replaceChildren(...line.classes.map((row) => classRow(row, line.items)));
  // A card is kept, so that its picture is fetched once.
  const keyOf = (reject) => `${reject.number} ${reject.time}`;
  cards = new Map(line.rejects.map((reject) => [keyOf(reject), cards.get(keyOf(reject)) ?? rejectCard(reject)]));
  byId("rejects").replaceChildren(...cards.values());
  byId("details").replaceChildren(...details(line));
  byId("capture").hidden = !line.outputs.capture;
}

async function refreshState() {
  show(await (await request("state")).json());
}

async function refreshPicture() {
  if (document.hidden) return;
  const response = await request("picture.jpg");
  if (response.status !== 200) return;
  const picture = byId("picture");
  const old = picture.src;
  picture.src = URL.createObjectURL(await response.blob());
  picture.hidden = false;
  URL.revokeObjectURL(old);
}

const showOffline = () => showHealth("offline", "", []);

async function repeat(refresh, pause) {
  for (;;) {
    await refresh().catch(showOffline);
    await new Promise((resume) => setTimeout(resume, pause));
  }
}

byId("capture").addEventListener("click", () =>
  request("capture", { method: "POST", headers: { "X-Sortline": "1" } }).catch(showOffline),
);
repeat(refreshState, STATE_MS);
repeat(refreshPicture, PICTURE_MS);
