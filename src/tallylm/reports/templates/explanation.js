"use strict";
// The user's text reaches the page through textContent alone.
const data = JSON.parse(document.getElementById("data").textContent);
const text = document.getElementById("text");
const tokens = Array.from(text.querySelectorAll("span"));
const places = new Map(tokens.map((token, place) => [token, place]));
const unknown = new Set(data.unknown);
const great = Float64Array.from(data.bits).sort()[Math.floor(0.98 * tokens.length)];
let current = -1;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function spelled(name) {
  const shown = name.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return element("code", shown.slice(0, 200) || "(no character of its own)");
}

function table(titles, rows) {
  const line = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  return rows.length ? element("table", line("th", titles), ...rows.map((row) => line("td", row))) : "";
}

function rowOf(column, place) {
  const width = column.length / tokens.length;
  return Array.from({ length: width }, (_, rank) => place * width + rank);
}

function alternatives(place) {
  const rows = rowOf(data.alternatives, place)
    .filter((at) => data.alternatives[at] >= 0)
    .map((at) => [spelled(data.names[data.alternatives[at]]), `${(data.chances[at] / 10).toFixed(1)}%`]);
  return table(["Likeliest here", ""], rows) || element("p", "No token had even 1%.");
}

function witnesses(place) {
  if (!data.witnesses) return "";
  const count = (tenths) => (tenths / 10).toLocaleString("en");
  const say = (n) => (data.unit === "share" ? `${n}%` : `${n > 0 ? "+" : ""}${(n / 100).toFixed(2)}`);
  const counted = (at) => (data.totals[at] ? `${count(data.own[at])} of ${count(data.totals[at])}` : "–");
  const rows = rowOf(data.witnesses, place)
    .filter((at) => data.say[at] || data.totals?.[at])
    .map((at) => [data.sources[data.witnesses[at]], say(data.say[at]), data.totals ? counted(at) : ""]);
  return table(["Decided by", data.unit, data.totals ? "counted it" : ""], rows);
}

function select(place) {
  place = Math.max(0, Math.min(place, tokens.length - 1));
  tokens[current]?.classList.remove("current");
  tokens[(current = place)].classList.add("current");
  const chance = 100 * 2 ** (-data.logs[place] / 10000);
  const facts = ` ${(data.bits[place] / 100).toFixed(2)} bits, ${chance.toPrecision(3)}%`;
  const note = unknown.has(place) ? "; unknown, so its spelling is paid for" : "";
  const heading = element("p", element("b", spelled(tokens[place].textContent)), facts + note);
  document.getElementById("detail").replaceChildren(heading, alternatives(place), witnesses(place));
}

function nextWhere(step, test) {
  for (let place = current + step; tokens[place]; place += step) if (test(place)) return place;
  return current;
}

function nextLine(step) {
  const box = (place) => tokens[place].getClientRects()[0] ?? tokens[place].getBoundingClientRect();
  const from = box(Math.max(current, 0));
  const lines = (place) => (step * (box(place).top - from.top)) / from.height;
  const first = nextWhere(step, (place) => lines(place) > 0.5);
  let best = Math.max(first, 0);
  for (let place = best; tokens[place] && lines(place) < lines(best) + 0.5; place += step) {
    if (Math.abs(box(place).left - from.left) < Math.abs(box(best).left - from.left)) best = place;
  }
  return best;
}

const moves = {
  ArrowRight: () => current + 1,
  ArrowLeft: () => current - 1,
  ArrowDown: () => nextLine(1),
  ArrowUp: () => nextLine(-1),
  Home: () => 0,
  End: () => tokens.length,
  n: () => nextWhere(1, (place) => data.bits[place] >= great),
  p: () => nextWhere(-1, (place) => data.bits[place] >= great),
};

document.addEventListener("keydown", (event) => {
  const move = moves[event.key] ?? moves[event.key.toLowerCase()];
  if (!move || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  select(move());
  tokens[current].scrollIntoView({ block: "nearest" });
});
// Unlike pointerover, this does not fire when the keys scroll text under a resting pointer.
for (const kind of ["pointermove", "pointerdown"]) {
  text.addEventListener(kind, (event) => {
    const place = places.get(event.target);
    if (place !== undefined && place !== current) select(place);
  });
}
text.addEventListener("focus", () => current < 0 && select(0));
