// A hang, its stacks, and stragglers. Every rank here is a worker's.

import { element } from "./dom.js";
import { code, faint, fold, more, paragraph, rankList, section, strong, table, time, unbroken, whole } from "./parts.js";
import { capitalised, counted, duration } from "./words.js";

const VERDICTS = {
  deadlock: "the ranks wait for each other",
  unclear: "there is too little evidence to blame a rank",
  stalled: "no rank waits for another, and none is working",
};
const RANK_AND_HOST = [["Rank", (one) => one.rank], ["Host", (one) => one.host]];

const otherSuspects = ({ suspect_count: count }) => (count > 1 ? ` and ${count - 1} more` : "");

export function hangHeadline(hang) {
  const [first] = hang.suspects;
  return first ? `rank ${first.rank} on ${first.host}${otherSuspects(hang)}` : VERDICTS[hang.verdict];
}

export function currentHang(hang) {
  const [first] = hang.suspects;
  const title = first ? [`Held up by rank ${first.rank} on `, whole(first.host), otherSuspects(hang)] : capitalised(hangHeadline(hang));
  const since = paragraph("Hung since ", time(hang.since), ": nothing has moved for ", unbroken(duration(hang.seconds)), ".");
  const where = [first?.where && paragraph("At ", code(first.where)), first?.note && paragraph(`It ${first.note}.`)];
  return section("hang", title, where, since, evidence(hang, 1), stacksOf(hang));
}

export function pastHang(hang) {
  const since = paragraph("Hung from ", time(hang.since), ` for ${duration(hang.seconds)}: `, strong(hangHeadline(hang)));
  return element("div", {}, since, evidence(hang, 0));
}

// `named` is how many suspects the text above has described in full.
function evidence({ suspects, suspect_count: count, unseen, waiting, verdict }, named) {
  const columns = [...RANK_AND_HOST, ["At", (one) => code(one.where)], ["Note", (one) => one.note]];
  const places = (title, ranks) => ranks.length > 0 && [element("h3", {}, title), table(columns, ranks, (one) => one.rank)];
  const sets = [["Ranks", (set) => rankList(set.ranks, set.count)], [verdict === "stalled" ? "Note" : "Waiting", (set) => set.title], ["At", (set) => code(set.where)]];
  return [
    suspects.length > named && places("Suspects", suspects),
    more(count - suspects.length, "suspect"),
    places("Awaited, but may be waiting themselves", unseen),
    table(sets, waiting, (set) => set.ranks[0][0]),
  ];
}

export function stacksOf({ stacks, stacks_left_out: leftOut }) {
  const stackOf = ({ count, ranks, host, title, frames }) => {
    const who = count === 1 ? `Rank ${rankList(ranks)} on ${host}` : `Ranks ${rankList(ranks, count)}, the first on ${host}`;
    return element("div", {}, element("h3", {}, who, title && `: ${title}`), element("pre", {}, frames.join("\n")));
  };
  const content = [faint("The rarest first, each with its innermost call last."), stacks.map(stackOf), more(leftOut, "stack", ", for which there was no room")];
  return stacks.length + leftOut > 0 && fold(counted(stacks.length, "stack"), content);
}

export function stragglers({ slow }) {
  const columns = [
    ...RANK_AND_HOST,
    ["Others wait for it", (one) => `${Math.round(one.share * 100)}% of the time`],
    ["Lately", (one) => `${duration(one.seconds)} of ${duration(one.of_seconds)}`],
  ];
  return slow.length > 0 && section("slow", "Stragglers", table(columns, slow, (one) => one.rank));
}
