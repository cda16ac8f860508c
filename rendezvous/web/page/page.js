// The status page. Whatever comes from a client enters the document as a text node, never as markup.

const REFRESH_MS = 1000;
const JOBS_A_PAGE = 100;
const RANGES_SHOWN = 20;
const LABEL_WIDTH = 52;
const RANK_STATES = { ".": "running", "+": "arrived", "?": "awaited", s: "silent", x: "dead", _: "spare" };

const byId = (id) => document.getElementById(id);
const place = () => new URLSearchParams(location.hash.slice(1));
const linkTo = (parameters) => `#${new URLSearchParams(parameters)}`;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child !== null && child !== false));
  return node;
}

function table(titles, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", titles), rows.map((cells) => row("td", cells)));
}

const faint = (text) => element("p", { className: "faint" }, text);
const stateOf = ({ state }) => element("span", { className: `state-${state}` }, state);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// The server

async function ask(view, parameters) {
  const token = sessionStorage.getItem("token");
  // A header carries bytes, so the token goes as its UTF-8.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const response = await fetch(`api/v1/${view}?${new URLSearchParams(parameters)}`, { headers, signal: AbortSignal.timeout(10000) });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status });
  return answer;
}

// The list of jobs

function jobsView({ items, total, next }, offset) {
  const rows = items.map((job) => [
    element("a", { href: linkTo({ job: job.job }) }, job.job),
    stateOf(job),
    job.generation || "",
    job.size || "",
    job.spares || "",
    job.restarts || "",
    job.bytes.toLocaleString("en"),
    job.waited_seconds === null ? "" : duration(job.waited_seconds),
  ]);
  return [
    element("h1", {}, counted(total, "job")),
    total > 0 && table(["Job", "State", "Generation", "Members", "Spares", "Restarts", "Bytes", "Longest wait"], rows),
    element(
      "p",
      {},
      offset > 0 && element("a", { href: linkTo({ offset: Math.max(offset - JOBS_A_PAGE, 0) }) }, "Previous"),
      " ",
      next !== null && element("a", { href: linkTo({ offset: next }) }, "Next"),
    ),
  ];
}

// One job

function jobView(job, ofWorkers = false) {
  const facts = [
    job.generation > 0 && `generation ${job.generation}`,
    job.size > 0 && counted(job.size, "member"),
    job.world_size > job.size && counted(job.world_size, "worker"),
    job.restarts > 0 && counted(job.restarts, "restart"),
    job.keys > 0 && counted(job.keys, "key"),
  ];
  return [
    element("h1", {}, ofWorkers ? "Its workers" : job.job),
    element("p", {}, stateOf(job), facts.filter(Boolean).map((fact) => ` · ${fact}`)),
    job.state === "failed" && element("p", {}, job.outcome.reason),
    element("h2", {}, "Waiting for"),
    ...waitsOf(job),
    ...(job.ranks ? [element("h2", {}, "Ranks"), ...rankGrid(job, ofWorkers)] : []),
    element("div", { className: "columns" }, lateOf(job), generationsOf(job, ofWorkers)),
    job.workers && element("section", { className: "workers" }, jobView(job.workers, true)),
  ];
}

function waitsOf(job) {
  const waits = job.joining ? [{ ...job.joining, title: "the next generation", kind: "join" }, ...job.barriers] : job.barriers;
  const unshown = job.open_barriers - job.barriers.length - (job.workers?.open_barriers ?? 0);
  if (!waits.length) return [faint("Nobody.")];
  return [...waits.flatMap(waitOf), unshown > 0 && faint(`and ${counted(unshown, "newer barrier")}`)];
}

function waitOf(wait) {
  const ranges = wait.missing.map(([first, last]) => (first === last ? first : `${first}–${last}`));
  const more = ranges.length > RANGES_SHOWN ? ", …" : "";
  const missing = ranges.length ? ` Missing ranks: ${ranges.slice(0, RANGES_SHOWN).join(", ")}${more}` : "";
  const rows = wait.absent.map((one) => [one.rank, one.name, one.host, `${duration(one.silent_seconds)} ago`, one.activity]);
  const progress = `, open for ${duration(wait.seconds)}: ${wait.arrived} of ${wait.size} have arrived.`;
  return [
    element("h3", {}, element("strong", {}, wait.title), progress, missing),
    rows.length ? table(["Rank", "Name", "Host", "Last heard", "Doing"], rows) : faint(wait.text),
  ];
}

function lateOf({ late }) {
  const rows = late.map((one) => [one.rank, one.name, one.host, one.times, duration(one.seconds)]);
  const content = rows.length ? table(["Rank", "Name", "Host", "Times", "In all"], rows) : faint("Nobody.");
  return element("section", {}, element("h2", {}, "Late most often"), content);
}

function generationsOf({ generations }, ofWorkers) {
  const rows = generations.map(({ generation, state, cause }) => {
    if (!cause?.detail) return [generation, cause ? cause.text : state];
    const id = `detail-${ofWorkers}-${generation}`;
    const parts = [element("summary", {}, cause.text), element("pre", {}, cause.detail)];
    return [generation, element("details", { id, open: byId(id)?.open ?? false }, parts)];
  });
  const content = rows.length ? table(["No.", "First cause"], rows) : faint("None yet.");
  return element("section", {}, element("h2", {}, "Generations"), content);
}

// The grid of ranks

function rankGrid(job, ofWorkers) {
  const cells = job.ranks + "_".repeat(job.spares);
  const legend = Object.entries(RANK_STATES).map(([mark, state]) =>
    element("span", {}, element("i", { className: state }), `${state} ${cells.split(mark).length - 1}`),
  );
  const shape = gridShape(cells.length, byId("view").clientWidth - LABEL_WIDTH);
  const canvas = element("canvas", { role: "img", ariaLabel: "The ranks, coloured by state" });
  Object.assign(canvas.dataset, shape);
  paint(canvas, cells, shape);
  canvas.onmousemove = (event) => {
    const column = Math.floor((event.offsetX - LABEL_WIDTH) / shape.pitch);
    const index = Math.floor(event.offsetY / shape.pitch) * shape.columns + column;
    const isCell = column >= 0 && column < shape.columns && index < cells.length;
    showTip(isCell ? { job: job.job, workers: ofWorkers, offset: index, limit: 1 } : null, event);
  };
  canvas.onmouseleave = () => showTip(null);
  return [element("div", { className: "legend" }, legend), canvas];
}

// Rows of a round length, so that a rank can be read off the grid.
function gridShape(count, width) {
  const fitting = [10, 20, 50, 100, 200, 500].filter((columns) => columns * 2 <= width);
  const columns = fitting.find((each) => each * each >= count * 2) ?? fitting.at(-1) ?? 10;
  return { columns, pitch: Math.max(Math.min(Math.floor(width / columns), count > 1000 ? 10 : 26), 2) };
}

function paint(canvas, cells, { columns, pitch }) {
  const rows = Math.ceil(cells.length / columns);
  const [width, height] = [LABEL_WIDTH + columns * pitch + 3, Math.max(rows * pitch, 14) + 3];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);

  Object.assign(pen, { fillStyle: colourOf("faint"), font: "11px system-ui", textAlign: "right", textBaseline: "top" });
  const step = [1, 5, 10, 20].find((each) => each * pitch >= 20);
  for (let row = 0; row < rows; row += step) pen.fillText(row * columns, LABEL_WIDTH - 8, row * pitch);

  for (const [mark, state] of Object.entries(RANK_STATES)) {
    pen.fillStyle = colourOf(state);
    // A lone missing rank must stand out among thousands, so its cell is a little larger.
    const inset = ["awaited", "silent", "dead"].includes(state) && pitch <= 10 ? -1 : pitch > 4 ? 1 : 0;
    for (let index = cells.indexOf(mark); index >= 0; index = cells.indexOf(mark, index + 1)) {
      const [x, y] = [LABEL_WIDTH + (index % columns) * pitch, Math.floor(index / columns) * pitch];
      pen.fillRect(x + inset, y + inset, pitch - 2 * inset, pitch - 2 * inset);
    }
  }
}

function colourOf(name) {
  const tip = byId("tip");
  tip.style.borderColor = `var(--${name})`;
  return getComputedStyle(tip).borderTopColor;
}

let tipQuery = null;

async function showTip(query, event) {
  const tip = byId("tip");
  if (event) Object.assign(tip.style, { left: `${Math.min(event.clientX + 14, innerWidth - 400)}px`, top: `${event.clientY + 14}px` });
  if (query?.offset === tipQuery?.offset) return;
  tipQuery = query;
  tip.hidden = true;
  await new Promise((resolve) => setTimeout(resolve, 60));
  if (!query || tipQuery !== query) return;
  const [member] = (await ask("members", query).catch(() => ({ items: [] }))).items;
  if (!member || tipQuery !== query) return;
  const who = `${member.rank === null ? "" : `rank ${member.rank}: `}${member.name} on ${member.host}`;
  tip.textContent = [who, member.state, `last heard ${duration(member.silent_seconds)} ago`, member.activity].filter(Boolean).join(", ");
  tip.hidden = false;
}

// Keeping it live

let turn = 0;

async function refresh() {
  const ownTurn = ++turn;
  const [job, offset] = [place().get("job"), Number(place().get("offset")) || 0];
  const answer = await (job ? ask("job", { job }) : ask("jobs", { offset, limit: JOBS_A_PAGE })).catch((error) => error);
  if (ownTurn !== turn) return;

  const failed = answer instanceof Error;
  const needsToken = answer.status === 401;
  const isUntried = needsToken && !sessionStorage.getItem("token");
  byId("trouble").textContent = !failed || isUntried ? "" : answer.status ? answer.message : "The server does not answer.";
  byId("sign-in").hidden = !needsToken;
  byId("view").classList.toggle("stale", failed);
  document.title = job ? `${job} · rdzv` : "rdzv";
  if (needsToken || answer.status === 404) byId("view").replaceChildren();
  // Not while something is selected, or a host's name could never be copied.
  if (!failed && getSelection().isCollapsed) {
    byId("view").replaceChildren(element("div", {}, job ? jobView(answer) : jobsView(answer, offset)));
  }
  if (!needsToken) setTimeout(() => ownTurn === turn && !document.hidden && refresh(), REFRESH_MS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  const job = byId("job").value.trim();
  if (job) location.hash = linkTo({ job });
  refresh();
};
onhashchange = () => {
  getSelection().removeAllRanges();
  showTip(null);
  refresh();
};
document.onvisibilitychange = refresh;
refresh();
