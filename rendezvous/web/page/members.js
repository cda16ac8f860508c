// A job's members, and the search for a host or a rank.

import { hostsOf } from "./generations.js";
import { badge, faint, pager, searched, searchField, section, table } from "./parts.js";
import { offsetOf } from "./place.js";
import { ask } from "./server.js";
import { HEARD_COLUMNS } from "./waits.js";
import { hasNodes, rankRange, shownName } from "./words.js";

const MEMBERS_A_PAGE = 20;

const holds = ({ worker_ranks: ranks }, rank) => ranks && ranks[0] <= rank && rank <= ranks[1];

export async function loadMembers(job) {
  const [find, offset, [last]] = [searched(), offsetOf("members"), job.generations];
  if (job.size || job.joining || !last?.size) return ask("members", { job: job.job, find, offset, limit: MEMBERS_A_PAGE });

  // An ended job has no members, but its record says where each rank ran.
  const hosts = await hostsOf(job.job, last);
  const ranked = /^\d+$/.test(find) ? [...hosts.filter((one) => holds(one, Number(find))), ...hosts.filter((one) => one.rank === Number(find))] : [];
  const found = [...new Set([...ranked, ...hosts.filter((one) => one.host.toLowerCase().includes(find.toLowerCase()))])];
  return { items: found.slice(offset, offset + MEMBERS_A_PAGE), total: found.length, ofGeneration: last };
}

export function members(job, { items, total, ofGeneration }) {
  const ofNodes = hasNodes(ofGeneration ?? job);
  const columns = [
    ["Host", (one) => one.host],
    [ofNodes ? "Ranks" : "Rank", (one) => one.worker_ranks && rankRange(one.worker_ranks)],
    ofNodes && ["Node rank", (one) => one.rank],
  ];
  const liveColumns = [
    ["State", (one) => badge(one.state)],
    ["Name", (one) => shownName(one.name)],
    ["Address", (one) => one.address],
    items.some((one) => one.role !== "default") && ["Role", (one) => one.role],
    ...HEARD_COLUMNS,
  ];
  return section(
    "members",
    ofGeneration ? `Hosts of generation ${ofGeneration.generation}` : "Members",
    searchField(ofGeneration ? "Find a rank or a host" : "Find a rank, a host or a name", "members"),
    table(ofGeneration ? columns : [...columns, ...liveColumns], items, (one) => `${one.rank} ${one.name}`),
    total === 0 && faint(searched() ? "Nothing matches." : "None."),
    pager("members", MEMBERS_A_PAGE, total),
  );
}
