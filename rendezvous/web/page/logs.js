// The workers' latest output. Each look asks every agent, so it is fetched only while it is shown.

import { element } from "./dom.js";
import { faint, rankList, section } from "./parts.js";
import { adjust, place } from "./place.js";
import { ask } from "./server.js";

const LINES = 100;
const MS_FOR_EACH_HOST = 2;
const FILTERS = { rank: "Rank", host: "Host", generation: "Generation" };

let latest = null; // the last answer, with what was asked and when

export async function loadLogs({ job }) {
  if (!place().has("logs")) return null;
  const filters = Object.keys(FILTERS).map((name) => [name, place().get(name)?.trim()]);
  const question = { job, limit: LINES, ...Object.fromEntries(filters.filter(([, value]) => value)) };
  const key = JSON.stringify(question);
  if (latest?.key !== key || Date.now() > latest.at + MS_FOR_EACH_HOST * (latest.answer.hosts ?? 0)) {
    latest = { key, answer: await ask("logs", question).catch((error) => ({ error: error.message })), at: Date.now() };
  }
  return latest.answer;
}

export function logs(job, output) {
  if (!job.of_agents && !job.about) return false;
  const isShown = place().has("logs");
  const toggle = element("button", { "aria-pressed": `${isShown}`, onclick: () => adjust({ logs: !isShown && 1 }) }, "Show the output");
  const field = ([name, label]) =>
    element("input", { key: name, name, placeholder: label, "aria-label": label, value: place().get(name) ?? "", oninput: (event) => adjust({ [name]: event.target.value }) });
  return section("logs", "Logs", element("div", { class: "filters" }, toggle, isShown && Object.entries(FILTERS).map(field)), isShown && output && content(output));
}

function content({ error, lines, left_out: leftOut, notes }) {
  if (error) return faint(error);
  const text = lines.map((line) => `[${rankList(line.ranks, line.count)}] ${line.text}`).join("\n");
  const note = ({ text, hosts, count }) => faint(`${hosts.join(", ")}${count > hosts.length ? ` and ${count - hosts.length} more` : ""}: its agent ${text}.`);
  return [leftOut > 0 && faint("Earlier lines are not shown."), lines.length ? element("pre", { draw: keepAtEnd, onscroll }, text) : faint("There is no output."), notes.map(note)];
}

// It shows the newest lines, until the reader scrolls up.
const scrolledUp = new WeakSet();
const keepAtEnd = (node) => queueMicrotask(() => scrolledUp.has(node) || (node.scrollTop = node.scrollHeight));

function onscroll({ target }) {
  if (target.scrollTop + target.clientHeight < target.scrollHeight - 2) scrolledUp.add(target);
  else scrolledUp.delete(target);
}
