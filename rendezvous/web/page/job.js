// One job. What holds it up comes first: who, where, and since when.

import { element } from "./dom.js";
import { generations, loadGenerations } from "./generations.js";
import { rankGrid } from "./grid.js";
import { currentHang, stragglers } from "./hang.js";
import { loadLogs, logs } from "./logs.js";
import { loadMembers, members } from "./members.js";
import { losses, safeSteps, stepFacts } from "./progress.js";
import { badge, code, facts, faint, fold, paragraph, section, stateOf, time } from "./parts.js";
import { plannedStop, standing } from "./recovery.js";
import { ask } from "./server.js";
import { timeline } from "./timeline.js";
import { late, loadBarriers, silent, waits } from "./waits.js";
import { capitalised, counted, hasNodes, rankNoun } from "./words.js";

const ENDINGS = { failed: "The job failed", stopped: "The job was stopped", lost: "The job was lost" };

export async function loadJob(name) {
  const job = await ask("job", { job: name });
  const [output, memberPage, history, workersHistory] = await Promise.all([
    loadLogs(job),
    loadMembers(job),
    loadGenerations(name, job, false),
    loadGenerations(name, job.workers, true),
    loadBarriers(name, job, false),
    loadBarriers(name, job.workers, true),
  ]);
  return { job, output, memberPage, history, workersHistory };
}

export function jobView({ job, output, memberPage, history, workersHistory }) {
  const { workers } = job;
  return [
    element("h1", {}, job.job),
    sizes(job),
    facts(
      job.started_at && ["started ", time(job.started_at)],
      job.ended_at && ["ended ", time(job.ended_at)],
      ...stepFacts(job),
    ),
    job.notice && faint(`${capitalised(job.notice)}.`),
    about(job),
    safeSteps(job),
    job.hang && currentHang(job.hang),
    failure(job),
    plannedStop(job),
    silent(job, false),
    workers && silent(workers, true),
    stragglers(job),
    waits(job),
    standing(job),
    timeline(job),
    logs(job, output),
    losses(job),
    job.ranks && section("ranks", `${capitalised(rankNoun(job))}s`, rankGrid(job.job, job, false)),
    members(job, memberPage),
    late(job, "late"),
    generations(job, history, false),
    workers &&
      section(
        "workers",
        "The workers that use rdzv",
        sizes(workers),
        workers.ranks && rankGrid(job.job, workers, true),
        late(workers, "workers-late"),
        workers.generations.some((each) => each.cause) && generations(workers, workersHistory, true),
      ),
  ];
}

function sizes(job) {
  return facts(
    badge(stateOf(job)),
    job.generation > 0 && `generation ${job.generation}`,
    job.size > 0 && counted(job.size, "member"),
    hasNodes(job) && counted(job.world_size, "worker"),
    job.spares > 0 && counted(job.spares, "spare"),
    job.restarts > 0 && counted(job.restarts, "restart"),
    job.keys > 0 && counted(job.keys, "key"),
  );
}

function about({ about: it }) {
  return it && element("div", { id: "about" }, paragraph(code(it.script)), faint(`Started by ${it.owner} in ${it.folder}`, it.logs && `, with logs in ${it.logs}`));
}

// Why the job is not running now.
function failure({ state, reason, outcome, generations: [last] }) {
  const why = (title, text, detail) => section("failure", title, paragraph(text), detail && fold("Detail", element("pre", {}, detail)));
  if (reason) return why(ENDINGS[state], reason, outcome?.detail);
  return state === "recovering" && last?.cause && why(`Generation ${last.generation} ended`, last.cause.text, last.cause.detail);
}
