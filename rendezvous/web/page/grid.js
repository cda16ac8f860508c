// The grid of a job's members, on a canvas since there may be thousands, and its tooltip.

import { element, patch } from "./dom.js";
import { ask } from "./server.js";
import { duration, hasNodes, rankNoun, rankRange, shownName } from "./words.js";

const LABEL_WIDTH = 52;
const TIP_DELAY_MS = 60;
const RANK_STATES = { ".": "running", "+": "arrived", "?": "awaited", s: "silent", x: "dead", _: "spare" };
const RARE_STATES = { "!": "suspect", b: "benched", c: "cordoned", j: "joining" }; // in the legend only if they occur

const tip = document.getElementById("tip");
const painted = new WeakMap();
let pointed = null;

export function rankGrid(name, view, ofWorkers) {
  const cells = view.ranks + view.unseated;
  const shown = [...Object.entries(RANK_STATES), ...Object.entries(RARE_STATES).filter(([mark]) => cells.includes(mark))];
  const legend = shown.map(([mark, state]) =>
    element("span", {}, element("i", { class: state }), `${state} ${cells.split(mark).length - 1}`),
  );
  const shape = gridShape(cells.length, document.getElementById("view").clientWidth - LABEL_WIDTH - 3);
  const onmousemove = (event) => {
    const column = Math.floor((event.offsetX - LABEL_WIDTH) / shape.pitch);
    const offset = Math.floor(event.offsetY / shape.pitch) * shape.columns + column;
    if (column < 0 || column >= shape.columns || offset < 0 || offset >= cells.length) return hideTip();
    point({ canvas: event.target, view, query: { job: name, workers: ofWorkers, offset, limit: 1 } }, event);
  };
  const draw = (canvas) => paint(canvas, cells, shape);
  return [
    element("div", { class: "legend" }, legend),
    element("canvas", { role: "img", "aria-label": "The members, coloured by state", draw, onmousemove, onmouseleave: hideTip }),
  ];
}

// Rows of a round length, so that a rank can be read off the grid.
function gridShape(count, width) {
  const fitting = [10, 20, 50, 100, 200, 500].filter((columns) => columns * 2 <= width);
  const columns = fitting.find((each) => each * each >= count * 2) ?? fitting.at(-1) ?? 10;
  return { columns, pitch: Math.max(Math.min(Math.floor(width / columns), count > 1000 ? 10 : 26), 2) };
}

function paint(canvas, cells, { columns, pitch }) {
  const picture = [cells, columns, pitch, devicePixelRatio, colourOf("faint")].join();
  if (painted.get(canvas) === picture) return;
  painted.set(canvas, picture);
  Object.assign(canvas.dataset, { columns, pitch });
  const rows = Math.ceil(cells.length / columns);
  const [width, height] = [LABEL_WIDTH + columns * pitch + 3, Math.max(rows * pitch, 14) + 3];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);

  Object.assign(pen, { fillStyle: colourOf("faint"), font: "11px system-ui", textAlign: "right", textBaseline: "top" });
  const step = [1, 5, 10, 20].find((each) => each * pitch >= 20);
  for (let row = 0; row < rows; row += step) pen.fillText(row * columns, LABEL_WIDTH - 8, row * pitch);

  for (const [mark, state] of Object.entries({ ...RANK_STATES, ...RARE_STATES })) {
    pen.fillStyle = colourOf(state);
    // A lone missing rank must stand out among thousands, so its cell is a little larger.
    const inset = ["awaited", "silent", "dead", "suspect"].includes(state) && pitch <= 10 ? -1 : pitch > 4 ? 1 : 0;
    for (let index = cells.indexOf(mark); index >= 0; index = cells.indexOf(mark, index + 1)) {
      const [x, y] = [LABEL_WIDTH + (index % columns) * pitch, Math.floor(index / columns) * pitch];
      pen.fillRect(x + inset, y + inset, pitch - 2 * inset, pitch - 2 * inset);
    }
  }
}

function colourOf(name) {
  tip.style.borderColor = `var(--${name})`;
  return getComputedStyle(tip).borderTopColor;
}

function point(cell, { clientX, clientY }) {
  // It opens towards the middle of the window, where there is room.
  const [left, right] = clientX < innerWidth / 2 ? [`${clientX + 14}px`, "auto"] : ["auto", `${innerWidth - clientX}px`];
  Object.assign(tip.style, { left, right, top: `${clientY + 14}px` });
  if (cell.canvas === pointed?.canvas && cell.query.offset === pointed.query.offset) return;
  hideTip();
  pointed = cell;
  setTimeout(() => pointed === cell && refreshTip(), TIP_DELAY_MS);
}

export function hideTip() {
  pointed = null;
  tip.hidden = true;
}

export async function refreshTip() {
  const cell = pointed;
  if (!cell?.canvas.isConnected) return hideTip();
  const [member] = (await ask("members", cell.query).catch(() => ({ items: [] }))).items;
  if (pointed !== cell) return;
  if (!member) return hideTip();
  const rank = member.rank === null ? "" : `${rankNoun(cell.view)} ${member.rank}: `;
  const workers = hasNodes(cell.view) && member.worker_ranks && `ranks ${rankRange(member.worker_ranks)}`;
  const heard = `last heard ${duration(member.silent_seconds)} ago`;
  patch(tip, [rank + [shownName(member.name), member.host].filter(Boolean).join(" on "), workers, member.state, heard, member.activity].filter(Boolean).join(", "));
  tip.hidden = false;
}
