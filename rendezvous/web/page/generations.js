// A job's story: each generation's times, hosts, cause, traceback and stacks.

import { element } from "./dom.js";
import { pastHang, stacksOf } from "./hang.js";
import { badge, facts, faint, fold, pager, paragraph, section, strong, time } from "./parts.js";
import { adjust, offsetOf, place } from "./place.js";
import { ask, askAll } from "./server.js";
import { counted, duration, hasNodes, rankRange } from "./words.js";

const GENERATIONS_A_PAGE = 10; // as in a job's overview

const listName = (ofWorkers) => (ofWorkers ? "workers-generations" : "generations");
const knownHosts = new Map();

// A generation's hosts never change, so they are fetched once.
export async function hostsOf(job, { generation, started_at: startedAt, size, hosts }) {
  if (hosts.length >= size) return hosts;
  const key = JSON.stringify([job, generation, startedAt]);
  if (!knownHosts.has(key)) knownHosts.set(key, await askAll("hosts", { job, generation }));
  return knownHosts.get(key);
}

export async function loadGenerations(name, view, ofWorkers) {
  if (!view) return [];
  const offset = offsetOf(listName(ofWorkers));
  const items = offset ? (await ask("history", { job: name, workers: ofWorkers, offset, limit: GENERATIONS_A_PAGE })).items : view.generations;
  const inFull = items.find((each) => `${each.generation}` === place().get("hosts"));
  if (inFull) inFull.hosts = await hostsOf(name, inFull);
  return items;
}

export function generations(view, items, ofWorkers) {
  const list = listName(ofWorkers);
  const content = view.generation_count ? items.map((each) => generation(each, view)) : faint("None yet.");
  const isLastPage = offsetOf(list) + GENERATIONS_A_PAGE >= view.generation_count;
  const isCut = isLastPage && items.at(-1)?.generation > 1;
  return section(list, "Generations", content, isCut && faint("The server keeps no earlier ones."), pager(list, GENERATIONS_A_PAGE, view.generation_count));
}

function generation(each, view) {
  const { generation: number, started_at: startedAt, ended_at: endedAt, cause, hang } = each;
  const state = view.hang && number === view.generation ? "hung" : each.state;
  return element(
    "article",
    { key: number, "data-generation": number },
    facts(
      strong(`Generation ${number}`),
      !(state === "ended" && endedAt) && badge(state),
      startedAt && ["started ", time(startedAt)],
      endedAt && ["ended ", time(endedAt)],
      startedAt && endedAt && `ran ${duration(endedAt - startedAt)}`,
      Number.isInteger(each.first_step) && `steps ${each.first_step} to ${each.last_step}`,
    ),
    each.resumed && faint(each.resumed.refusal ? `From no snapshot: ${each.resumed.refusal}` : `From the snapshot of step ${each.resumed.step}.`),
    cause && paragraph(cause.text),
    cause?.detail && fold(cause.kind === "raised" ? "Traceback" : "Detail", element("pre", {}, cause.detail)),
    hang && fold("The hang", pastHang(hang)),
    stacksOf(each),
    each.size > 0 && hostList(each),
  );
}

function hostList(each) {
  const { generation: number, hosts, size } = each;
  const ranks = (one) => element("span", { class: "faint" }, ` rank${hasNodes(each) ? "s" : ""} ${rankRange(one.worker_ranks)}`);
  // The button is about to go, and would take the keyboard's place with it.
  const onclick = ({ target }) => {
    target.closest("details").querySelector("ul").focus();
    adjust({ hosts: number });
  };
  const showAll = element("button", { onclick }, `Show all ${size}`);
  return fold(
    counted(size, "host"),
    element("ul", { class: "hosts", tabindex: 0 }, hosts.map((one) => element("li", {}, one.host, ranks(one)))),
    hosts.length < size && faint(`These are the first ${hosts.length}. `, showAll),
  );
}
