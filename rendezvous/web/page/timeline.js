// A job's step over time, with a mark and a cause for each restart.

import { element } from "./dom.js";
import { more, section, table, time } from "./parts.js";
import { timeOfDay } from "./words.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [190, 60, 8, 10, 22];
const CAUSES_SHOWN = 10;

export function timeline({ timeline: { steps, restarts }, started_at: startedAt, ended_at: endedAt }) {
  if (!steps.length) return false;
  const width = Math.min(document.getElementById("view").clientWidth, 900);
  const [first, last] = [startedAt, Math.max(endedAt ?? Date.now() / 1000, ...steps.map(([at]) => at))];
  const [least, most] = [Math.min, Math.max].map((extreme) => extreme(...steps.map(([, step]) => step)));
  const x = (at) => (LEFT + ((width - LEFT - RIGHT) * Math.max(at - first, 0)) / (last - first || 1)).toFixed(1);
  const y = (step) => (HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * (step - least)) / (most - least || 1)).toFixed(1);
  const label = (text, attributes) => element("text", attributes, `${text}`);
  const level = (step) => [element("line", { x1: LEFT, x2: width - RIGHT, y1: y(step), y2: y(step) }), label(step, { x: LEFT - 6, y: y(step), dy: 4, "text-anchor": "end" })];
  // Each generation has its own line, so steps that are done twice show as a drop.
  const line = (generation) => {
    const points = steps.filter((each) => each[2] === generation).map(([at, step]) => `${x(at)},${y(step)}`);
    return element("polyline", { key: generation, points: [points[0], ...points].join(" ") });
  };
  const mark = ({ generation, at, kind, text }) =>
    element(
      "g",
      { key: generation, class: ["left", "resize"].includes(kind) ? "restart planned" : "restart" },
      element("title", {}, `Generation ${generation} ended: ${text}`),
      element("line", { x1: x(at), x2: x(at), y1: TOP, y2: HEIGHT - BOTTOM }),
      element("circle", { cx: x(at), cy: TOP, r: 4 }),
    );
  const chart = element(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": `The step over time, from ${least} to ${most}` },
    [...new Set([least, most])].map(level),
    label(timeOfDay(first), { x: LEFT, y: HEIGHT - 4 }),
    label(timeOfDay(last), { x: width - RIGHT, y: HEIGHT - 4, "text-anchor": "end" }),
    [...new Set(steps.map((each) => each[2]))].map(line),
    restarts.map(mark),
  );
  const columns = [["Generation", (one) => one.generation], ["Ended", (one) => time(one.at)], ["Cause", (one) => one.text]];
  const latest = restarts.slice(-CAUSES_SHOWN).reverse();
  return section("timeline", "Steps over time", chart, table(columns, latest, (one) => one.generation), more(restarts.length - latest.length, "restart"));
}
