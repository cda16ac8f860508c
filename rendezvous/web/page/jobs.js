// The list of jobs. All of it is fetched, since the server pages it by name and a hung job may be on any page.

import { element } from "./dom.js";
import { hangHeadline } from "./hang.js";
import { badge, faint, pager, searched, searchField, stateOf, table, time, unbroken } from "./parts.js";
import { adjust, linkTo, offsetOf, place } from "./place.js";
import { askAll } from "./server.js";
import { byteSize, counted, duration } from "./words.js";

const JOBS_A_PAGE = 100;
const STATES = ["hung", "failing", "recovering", "forming", "running", "idle", "failed", "lost", "stopped", "finished"]; // the most urgent first
const byName = new Intl.Collator("en", { numeric: true }).compare;

// A title, a job's cell, and the number to sort by: the largest first.
const COLUMNS = [
  ["Job", (job) => element("a", { href: linkTo({ job: job.job }) }, job.job)],
  ["State", stateCell, (job) => -STATES.indexOf(stateOf(job))],
  ["Members", membersCell, (job) => job.size],
  ["Step", (job) => Number.isInteger(job.step) && `${job.step}`, (job) => job.step],
  ["Generation", (job) => job.generation || "", (job) => job.generation],
  ["Failures", (job) => job.failures || "", (job) => job.failures],
  ["Lost", (job) => job.lost_seconds > 0 && unbroken(duration(job.lost_seconds)), (job) => job.lost_seconds],
  ["Longest wait", (job) => job.waited_seconds !== null && unbroken(duration(job.waited_seconds)), (job) => job.waited_seconds],
  ["Memory", (job) => job.bytes > 0 && unbroken(byteSize(job.bytes)), (job) => job.bytes],
  ["Started", (job) => time(job.started_at), (job) => job.started_at],
  ["Ended", (job) => time(job.ended_at), (job) => job.ended_at],
];

export async function loadJobs() {
  // A job that starts between two requests pushes another onto both pages.
  return [...new Map((await askAll("jobs", {})).map((job) => [job.job, job])).values()];
}

export function jobsView(jobs) {
  const [word, state, offset] = [searched().toLowerCase(), place().get("state") ?? "", offsetOf("offset")];
  const matches = (job) => [job.job, reasonOf(job) ?? "", job.about?.script ?? ""].some((text) => text.toLowerCase().includes(word));
  const shown = sorted(jobs.filter((job) => (!state || stateOf(job) === state) && matches(job)));
  return [
    element("h1", {}, shown.length < jobs.length && `${shown.length} of `, counted(jobs.length, "job")),
    element("div", { class: "filters" }, searchField("Filter by name or cause", "offset"), stateFilters(jobs, state)),
    element("div", { id: "jobs" }, table(COLUMNS, shown.slice(offset, offset + JOBS_A_PAGE), (job) => job.job, sortHeading)),
    jobs.length > 0 && !shown.length && faint("No job matches."),
    pager("offset", JOBS_A_PAGE, shown.length),
  ];
}

function reasonOf({ hang, reason }) {
  if (hang) return hangHeadline(hang) + (hang.suspects[0]?.where ? ` at ${hang.suspects[0].where}` : "");
  return reason;
}

function membersCell({ size, spares, joined, min_size: least, max_size: most }) {
  if (joined !== null && least !== null) return unbroken(`${joined} of ${least}${most > least ? "+" : ""}`);
  return size > 0 && unbroken(size + (spares ? ` + ${spares} spare` : ""));
}

function stateCell(job) {
  const reason = reasonOf(job);
  return [badge(stateOf(job)), job.hang && [" for ", unbroken(duration(job.hang.seconds))], reason && element("div", { class: "reason" }, reason)];
}

function stateFilters(jobs, chosen) {
  const button = (state, text) =>
    element("button", { key: state, "data-state": state, "aria-pressed": `${state === chosen}`, onclick: () => adjust({ state, offset: 0 }) }, text);
  const ofState = (state) => {
    const count = jobs.filter((job) => stateOf(job) === state).length;
    return (count > 0 || state === chosen) && button(state, `${state} ${count}`);
  };
  return [button("", "all"), STATES.map(ofState)];
}

function order() {
  const [title, , sizeOf] = COLUMNS.find(([each]) => each === place().get("sort")) ?? COLUMNS[1];
  return { title, sizeOf, isReversed: place().has("reverse") };
}

function sorted(jobs) {
  const { sizeOf, isReversed } = order();
  const bySize = (one, other) => sizeOf(other) - sizeOf(one) || other.ended_at - one.ended_at;
  jobs.sort((one, other) => (sizeOf && bySize(one, other)) || byName(one.job, other.job));
  return isReversed ? jobs.reverse() : jobs;
}

function sortHeading(title) {
  const current = order();
  const isCurrent = title === current.title;
  const direction = Boolean(current.sizeOf) === current.isReversed ? "ascending" : "descending";
  const onclick = () => adjust({ sort: title, reverse: isCurrent && !current.isReversed && 1, offset: 0 });
  return element("th", { "aria-sort": isCurrent && direction }, element("button", { onclick }, title));
}
