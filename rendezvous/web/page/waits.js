// The waits that the server itself sees: joins, barriers and keys, of a job and of its workers. And who is silent or late.

import { element } from "./dom.js";
import { faint, fold, more, pager, paragraph, rankList, section, strong, table, unbroken } from "./parts.js";
import { offsetOf } from "./place.js";
import { ask } from "./server.js";
import { capitalised, counted, duration, hasNodes, rankCount, rankNoun, rankRange, shownName } from "./words.js";

const BARRIERS_A_PAGE = 10; // as in a job's overview
const KEY_WAITS_MAX = 10;

const listName = (ofWorkers) => (ofWorkers ? "workers-barriers" : "barriers");
const whoColumns = (noun) => [[capitalised(noun), (one) => one.rank], ["Host", (one) => one.host], ["Name", (one) => shownName(one.name)]];
export const HEARD_COLUMNS = [["Last heard", (one) => unbroken(`${duration(one.silent_seconds)} ago`)], ["Doing", (one) => one.activity]];

// The overview has the first page. If another is chosen, it takes that one's place.
export async function loadBarriers(name, view, ofWorkers) {
  const offset = offsetOf(listName(ofWorkers));
  if (view && offset) view.barriers = (await ask("barriers", { job: name, workers: ofWorkers, offset, limit: BARRIERS_A_PAGE })).items;
}

export function waits(job) {
  const views = [job, job.workers].filter(Boolean);
  const hasWaits = views.some((view) => view.joining || view.open_barriers || view.key_waits.length);
  if (hasWaits) return section("waits", "Waiting for", views.map((view) => waitsOf(view, view !== job)));
  // A hung job does wait, though not here.
  return !job.hang && job.state === "running" && section("waits", "Waiting for", faint("No barrier or key of rdzv is awaited, and no hang is known."));
}

function waitsOf(view, ofWorkers) {
  const prefix = ofWorkers ? "Workers: " : "";
  // Several rounds of one barrier can be open, and then only their order tells them apart.
  const seen = new Map();
  const keyOf = (title) => `${prefix}${title} ${seen.set(title, (seen.get(title) ?? 0) + 1).get(title)}`;
  const block = (title, children) => element("div", { key: keyOf(title), class: "wait" }, children);
  return [
    view.joining && block("join", barrier({ ...view.joining, title: "the next generation" }, view, prefix)),
    view.barriers.map((wait) => block(wait.title, barrier(wait, view, prefix))),
    pager(listName(ofWorkers), BARRIERS_A_PAGE, view.open_barriers - (view.workers?.open_barriers ?? 0)),
    view.key_waits.map((wait) => block(wait.title, keyWait(wait, view, prefix))),
    view.key_waits.length >= KEY_WAITS_MAX && faint(`These are the ${KEY_WAITS_MAX} waits for keys with the most waiters. There may be others.`),
  ];
}

function barrier(wait, view, prefix) {
  const noun = wait.kind === "pmi" ? "rank" : rankNoun(view);
  const count = rankCount(wait.missing);
  const unlisted = wait.absent.length > 0 && count - wait.absent.length;
  return [
    element("h3", {}, prefix, strong(wait.title), ", open for ", unbroken(duration(wait.seconds)), `: ${wait.arrived} of ${wait.size} have arrived${wait.needed < wait.size ? `; it needs ${wait.needed}` : ""}.`),
    wait.last_call_seconds > 0 && paragraph(`It starts in ${duration(wait.last_call_seconds)}, unless it fills up.`),
    count > 0 && paragraph(`Missing ${noun}s: ${rankList(wait.missing)}`),
    table([...whoColumns(noun), ...HEARD_COLUMNS], wait.absent, (one) => `${one.rank} ${one.name}`) || faint(wait.text),
    unlisted > 0 && fold(`and ${unlisted} more: all ${count} missing ${noun}s`, paragraph(wait.missing.map(rankRange).join(", "))),
  ];
}

function keyWait({ title, count, ranks, hosts }, view, prefix) {
  const seated = rankCount(ranks);
  return [
    element("h3", {}, prefix, `${count} ${count === 1 ? "waits" : "wait"} `, strong(title)),
    seated > 0 && paragraph(`${capitalised(rankNoun(view))}${seated > 1 ? "s" : ""} ${rankList(ranks)}, on ${hosts.join(", ")}`, hosts.length >= KEY_WAITS_MAX && seated > hosts.length && " and maybe others"),
  ];
}

export function silent(view, ofWorkers) {
  const count = view.ranks.split("s").length - 1;
  const [first] = view.silent;
  if (!first) return null;
  const title = count === 1 ? `${ofWorkers ? `Rank ${first.rank} on ` : ""}${first.host} is silent` : `${counted(count, ofWorkers ? "worker" : "member")} are silent`;
  const columns = [...whoColumns(rankNoun(view)), hasNodes(view) && ["Ranks", (one) => rankRange(one.worker_ranks)], ...HEARD_COLUMNS];
  const rest = more(count - view.silent.length, "silent member", ", which the grid shows");
  return section(ofWorkers ? "workers-silent" : "silent", title, table(columns, view.silent, (one) => one.rank), rest);
}

export function late(view, id) {
  const columns = [...whoColumns(rankNoun(view)), ["Times", (one) => one.times], ["In all", (one) => duration(one.seconds)]];
  return view.late.length > 0 && section(id, "Late most often", table(columns, view.late, (one) => one.name));
}
