// The user's text reaches the page as text nodes alone. A unit is a token, or the tokens that
// share a grapheme. `data.columns` is written by `explanation_page`.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [text, panel] = [byId("text"), document.querySelector("aside")];

async function unpacked([name, [width, packed]]) {
  const binary = atob(packed);
  const deflated = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) deflated[i] = binary.charCodeAt(i);
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const numbers = new Uint32Array(planes.length / width);
  for (let plane = 0, at = 0; plane < width; plane++) {
    for (let i = 0; i < numbers.length; i++) numbers[i] |= planes[at++] << (8 * plane);
  }
  return [name, numbers];
}

function runningSums(numbers) {
  const sums = new Uint32Array(numbers.length + 1);
  numbers.forEach((number, i) => (sums[i + 1] = sums[i] + number));
  return sums;
}

// The index of the last of the sorted numbers that is at most `value`, or -1.
function lastAtMost(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

const column = Object.fromEntries(await Promise.all(Object.entries(data.columns).map(unpacked)));
const count = column.bits.length;
const [offsets, firstTokens] = [runningSums(column.widths), runningSums(column.sizes)];
const detailed = runningSums(column.gaps).subarray(1);
const runs = Array.from(text.querySelectorAll("samp"));
const runStarts = runs.map((run) => Number(run.dataset.first));
const whole = runs.map((run) => run.textContent).join("");
const textOf = (first, last = first + 1) => whole.slice(offsets[first], offsets[last]);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Colouring

const positions = new WeakMap();

function painted(run) {
  if (run.firstElementChild) return run;
  const spans = new DocumentFragment();
  for (let unit = Number(run.dataset.first); unit < Number(run.dataset.last); unit++) {
    const [shown, level] = [textOf(unit), lastAtMost(data.levels, column.bits[unit] / 1000) + 1];
    const span = spans.appendChild(element("span", shown));
    span.className = `s${level}${/^\n?$/.test(shown) ? " end" : ""}`;
    positions.set(span, unit);
  }
  run.replaceChildren(spans);
  return run;
}

const watcher = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) {
      if (entry.isIntersecting) entry.target.querySelectorAll("samp").forEach(painted);
    }
  },
  { rootMargin: "100% 0px" },
);
for (const block of text.children) watcher.observe(block);
runs.filter((_, i) => runStarts[i] < 10000).forEach(painted);
addEventListener("beforeprint", () => runs.forEach(painted));

// A dropped sentence has a fractional position, between those of the units around it.
const dropped = new Map();
let unitsBefore = 0;
for (const part of text.querySelectorAll("samp, del")) {
  if (part.dataset.last) unitsBefore = Number(part.dataset.last);
  else positions.set(part, unitsBefore - 1 / (dropped.size + 2));
  if (!part.dataset.last) dropped.set(positions.get(part), part);
}

function nodeAt(position) {
  if (dropped.has(position)) return dropped.get(position);
  const run = lastAtMost(runStarts, position);
  return painted(runs[run]).children[position - runStarts[run]];
}

// The panel

const NAMED = {
  " ": "a space",
  "\n": "a line break",
  "\t": "a tab",
  "": "the end of the text",
  "</s>": "the end of the text",
  "<unk>": `an unknown ${data.noun}`,
};
const number = (value) => value.toLocaleString("en");
const bitsOf = (thousandths) => `${(thousandths / 1000).toFixed(2)} bits`;

function quoted(quote) {
  if (data.noun === "word") quote = quote.replace(/^[ \t]+(?=[^ \t])/, "");
  if (Object.hasOwn(NAMED, quote)) return NAMED[quote];
  if (/^(\\x[89a-f][0-9a-f])+$|^<0x[0-9A-F]{2}>$/.test(quote)) return "part of a rare character";
  const characters = Array.from(quote.replaceAll("\n", "↵").replaceAll("\t", "⇥"));
  const shown = (characters.length > 60 ? "…" : "") + characters.slice(-60).join("");
  return element("span", "“", element("code", shown), "”");
}

function probability(bits) {
  const percent = 100 * 2 ** -bits;
  if (percent > 99.9) return "over 99.9%";
  if (percent >= 0.01) return `${percent.toPrecision(3)}%`;
  const odds = { notation: "compact", compactDisplay: "long", maximumSignificantDigits: 2 };
  return bits > 49 ? "less than 1 in 500 trillion" : `1 in ${(2 ** bits).toLocaleString("en", odds)}`;
}

function table(titles, rows) {
  const line = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, ...[cell].flat())));
  return rows.length ? element("table", line("th", titles), ...rows.map((row) => line("td", row))) : "";
}

function cellsOf(numbers, row) {
  const width = numbers.length / detailed.length;
  return Array.from({ length: width }, (_, rank) => row * width + rank);
}

// What stands before the token that a row of details is about, in the words of `data.sentences`.
function contextOf(unit, row) {
  const token = firstTokens[unit] + column.within[row];
  const start = column.opens[lastAtMost(column.opens, token)] ?? 0;
  const unitOf = (back) => lastAtMost(firstTokens, Math.max(token - back, start));
  const before = textOf(unitOf(200), unit).toLowerCase();
  const words = before.match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];
  const begun = /[\p{L}\p{M}\p{N}]$/u.test(before) ? words.pop() : "";
  const earlier = (back) => (words.at(-back) ? ["the word ", quoted(words.at(-back))] : "no word");

  function quote(near, far) {
    const [first, last] = [unitOf(far), Math.min(unitOf(near) + 1, unit)];
    const parts = [];
    if (token - far < start) parts.push(`the start of the ${data.start}`);
    if (first < last && token - near >= start) parts.push(quoted(textOf(first, last)));
    if (near <= column.within[row]) parts.push("the start of this character");
    return parts.flatMap((part, i) => (i ? [" and ", part] : [part]));
  }

  const inWord = begun && ["in a word that begins ", quoted(begun)];
  const name = column.unknown[unit] ? NAMED["<unk>"] : quoted(textOf(unit));
  return {
    quote,
    token: column.sizes[unit] > 1 ? ["this part of ", quoted(textOf(unit))] : name,
    word: inWord || "between words",
    word_or_last: inWord || ["after ", ...quote(1, 1)],
    last_word: earlier(1),
    earlier_word: earlier(2),
  };
}

function worded(sentence, context) {
  const parts = (sentence[0].toUpperCase() + sentence.slice(1)).split(/\{([\w-]+)\}/);
  const filled = parts.flatMap((part, i) => {
    if (i % 2 === 0) return part || [];
    return /^\d+-\d+$/.test(part) ? context.quote(...part.split("-").map(Number)) : (context[part] ?? "");
  });
  if (typeof filled[0] === "string") filled[0] = filled[0][0].toUpperCase() + filled[0].slice(1);
  return filled.map((part) => part.cloneNode?.(true) ?? part);
}

function backOff(row, context) {
  if (!column.matched) return "";
  const [longest, used] = [Math.min(data.sentences.length - 1, column.history[row]), column.matched[row]];
  if (used >= longest) return "";
  const shorter = used ? `the shorter context {1-${used}}` : "how common it is anywhere";
  const sentence = `It has no record of {token} after {1-${used + 1}}, so it backed off to ${shorter}.`;
  return element("p", ...worded(sentence, context));
}

function sources(row, context) {
  if (!column.sources) return "";
  const rows = cellsOf(column.sources, row)
    .filter((at) => (column.totals ? column.totals[at] : column.weights[at]))
    .map((at) => {
      const [sentence, times] = [data.sentences[column.sources[at]], column.counts?.[at] ?? 0];
      const total = number(column.totals?.[at] ?? 0);
      const counts = { times: `${number(times)} time${times === 1 ? "" : "s"}`, total };
      const plain = column.totals ? `${sentence}: ${counts.times} in ${total}` : sentence;
      const back = column.pointers?.[at];
      const pointed = back ? [...context.quote(back, back), `, ${number(back)} back`] : "nothing";
      const said = data.worded ? worded(sentence, { ...context, ...counts, pointed }) : plain;
      return [element("span", ...[said].flat()), column.weights[at]];
    });
  // Two tables may have read the same context here.
  const merged = new Map();
  for (const [said, weight] of rows) {
    merged.set(said.textContent, [said, weight + (merged.get(said.textContent)?.[1] ?? 0)]);
  }
  const ranked = [...merged.values()].sort((a, b) => b[1] - a[1]);
  return table(["What it went by", "Weight"], ranked.map(([said, weight]) => [said, `${weight}%`]));
}

function alternatives(row) {
  const rows = cellsOf(column.alternatives, row)
    .filter((at) => column.alternatives[at])
    .map((at) => [quoted(data.names[column.alternatives[at] - 1]), `${(column.probs[at] / 10).toFixed(1)}%`]);
  return table(["What it expected", "Probability"], rows) || element("p", "It gave nothing even 1%.");
}

function aboutUnit(unit) {
  const [bits, spelling, size] = [column.bits[unit], column.spelling[unit], column.sizes[unit]];
  const facts = `: ${bitsOf(bits)} of surprise, a probability of ${probability(bits / 1000)}.`;
  const parts = [element("p", element("b", quoted(textOf(unit))), facts)];
  const note = (words) => parts.push(element("p", words));
  if (column.unknown[unit]) {
    const split = `${bitsOf(bits - spelling)} for an unknown one here, and ${bitsOf(spelling)} to spell it`;
    note(`The model does not know this ${data.noun}: ${split}.`);
  } else if (spelling) note(`Of those, ${bitsOf(spelling)} pay for text that the model does not read.`);
  if (size > 1) note(`The model reads it in ${size} parts. What follows is about the most surprising.`);
  const row = lastAtMost(detailed, unit);
  if (detailed[row] !== unit) {
    note(`In so long a text, only the ${number(detailed.length)} greatest surprises have details. Explain a shorter part to see them all.`);
    return parts;
  }
  const context = contextOf(unit, row);
  return [...parts, backOff(row, context), alternatives(row), sources(row, context)];
}

function aboutDropped(node) {
  const rows = JSON.parse(node.dataset.measures).map(([meaning, value]) => [meaning, value.toFixed(2)]);
  const reason = element("p", element("b", `${node.querySelector("b").textContent}.`));
  return [reason, table(["What was measured", ""], rows)];
}

// Moving about

let current = null;
const isPinned = () => panel.classList.contains("pinned");
const release = () => panel.classList.remove("pinned");

function select(position) {
  if (current !== null) nodeAt(current).classList.remove("current");
  const node = nodeAt((current = position));
  node.classList.add("current");
  byId("detail").replaceChildren(...(dropped.has(position) ? aboutDropped(node) : aboutUnit(position)));
}

function pin(position) {
  select(position);
  panel.classList.add("pinned");
  // Blocks take their true height only once in view, which can move the unit again.
  const show = () => nodeAt(current).scrollIntoView({ block: "nearest" });
  show();
  requestAnimationFrame(() => requestAnimationFrame(show));
}

function neighbour(step) {
  if (current === null) return 0;
  const unit = step > 0 ? Math.floor(current) + 1 : Math.ceil(current) - 1;
  const ahead = [...dropped.keys(), ...(unit >= 0 && unit < count ? [unit] : [])];
  const [nearest] = ahead.filter((at) => step * (at - current) > 0).sort((a, b) => step * (a - b));
  return nearest ?? current;
}

// Whether the first letter of the current line, which sets its direction, reads from the right.
function readsLeftward() {
  const at = offsets[Math.max(0, Math.floor(current))];
  const start = at ? whole.lastIndexOf("\n", at - 1) + 1 : 0;
  const [letter] = whole.slice(start, start + 500).match(/[\p{L}\n]/u) ?? [""];
  return /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u.test(letter);
}

function nextLine(step) {
  if (current === null || dropped.has(current)) return neighbour(step);
  const box = (unit) => nodeAt(unit).getClientRects()[0] ?? nodeAt(unit).getBoundingClientRect();
  const from = box(current);
  const lines = (unit) => (step * (box(unit).top - from.top)) / from.height;
  const aside = (unit) => Math.abs(box(unit).left - from.left);
  let best = current;
  for (let unit = current + step; unit >= 0 && unit < count; unit += step) {
    if (best !== current && lines(unit) > lines(best) + 0.5) break;
    if (lines(unit) > 0.5 && (best === current || aside(unit) < aside(best))) best = unit;
  }
  return best;
}

function nextSurprise(step) {
  const from = current ?? -1;
  const index = step > 0 ? lastAtMost(column.stops, from) + 1 : lastAtMost(column.stops, from - 0.001);
  return column.stops.at(index % column.stops.length) ?? current ?? 0;
}

const moves = {
  ArrowRight: () => neighbour(readsLeftward() ? -1 : 1),
  ArrowLeft: () => neighbour(readsLeftward() ? 1 : -1),
  ArrowDown: () => nextLine(1),
  ArrowUp: () => nextLine(-1),
  Home: () => 0,
  End: () => count - 1,
  n: () => nextSurprise(1),
  p: () => nextSurprise(-1),
};

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") release();
  const move = moves[event.key] ?? moves[event.key.toLowerCase()];
  if (!move || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  pin(move());
});
const positionOf = (event) => positions.get(event.target.closest("span, del"));
text.addEventListener("pointermove", (event) => {
  const position = positionOf(event);
  if (position !== undefined && position !== current && !isPinned()) select(position);
});
text.addEventListener("click", (event) => {
  const position = positionOf(event);
  if (position === undefined || (isPinned() && position === current)) release();
  else pin(position);
});
text.addEventListener("focusin", (event) => {
  if (event.target.matches(":focus-visible")) pin(positionOf(event) ?? current ?? 0);
});
for (const button of document.querySelectorAll("#words button")) {
  button.addEventListener("click", () => pin(Number(button.dataset.unit)));
}
byId("previous").addEventListener("click", () => pin(moves.p()));
byId("next").addEventListener("click", () => pin(moves.n()));
byId("release").addEventListener("click", release);
