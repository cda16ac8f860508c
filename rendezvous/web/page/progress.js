// A job's step, and where its time went.

import { paragraph, section, table, time } from "./parts.js";
import { counted, duration } from "./words.js";

const LOSSES = { failures: "Failures", hangs: "Hangs", planned_stops: "Planned stops", start_up: "Start-up", steps_redone: "Steps done twice" };

export function stepFacts({ step, step_at: at, step_seconds: seconds }) {
  return Number.isInteger(step) ? [[`step ${step} at `, time(at)], seconds > 0 && `${Number(seconds.toPrecision(3))} s a step`] : [];
}

export function safeSteps({ snapshots }) {
  if (!snapshots) return false;
  if (snapshots.trouble) return paragraph(`Snapshots are off: ${snapshots.trouble}`);
  const [process, host] = [snapshots.safe_from_lost_process, snapshots.safe_from_lost_host].map((step) => (step === null ? "no step" : `step ${step}`));
  return paragraph(`Snapshots: ${process} is safe from a lost process, and ${host} from a lost host.`);
}

export function losses({ lost, lost_seconds: total, failures, useful_share: share, steps_redone: redone }) {
  if (!(total > 0 || failures > 0)) return false;
  const hasUnknown = Object.values(lost).includes(null);
  const amount = `${hasUnknown ? "At least " : ""}${duration(total)} lost${failures ? `, with ${counted(failures, "failure")}` : ""}.`;
  const columns = [
    ["Lost to", (loss) => LOSSES[loss] + (loss === "steps_redone" && redone ? ` (${redone})` : "")],
    ["Time", (loss) => (lost[loss] === null ? "unknown" : duration(lost[loss]))],
  ];
  const useful = share !== null && ` ${(share * 100).toFixed(1)}% of the time was useful.`;
  return section("lost", "Lost time", paragraph(amount, useful), table(columns, Object.keys(LOSSES), (loss) => loss));
}
