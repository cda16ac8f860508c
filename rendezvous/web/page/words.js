// Numbers, times and ranks as text.

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const rankRange = ([first, last]) => (first === last ? `${first}` : `${first}–${last}`);
export const rankCount = (ranges) => ranges.reduce((sum, [first, last]) => sum + last - first + 1, 0);

// "Rank" is a worker's RANK. Where a member stands for workers, its own number is its node rank.
export const hasNodes = (job) => job.of_agents || job.world_size > job.size;
export const rankNoun = (job) => (hasNodes(job) ? "node rank" : "rank");

// A name that rdzv made up only keeps members apart. rdzv/protocol/names.py has the same rule.
export const shownName = (name) => name.replace(/^(agent|pid)(\d+)-[0-9a-f]{12}$/, (_, kind, pid) => (kind === "pid" ? `pid ${pid}` : ""));

export function duration(seconds) {
  if (seconds < 10) return `${Math.max(seconds, 0).toFixed(1)} s`;
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
  if (!minutes) return `${Math.floor(seconds)} s`;
  if (!hours) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return days ? `${days} d ${hours % 24} h` : `${hours} h ${minutes % 60} min`;
}

// In the reader's time zone. Swedish writes dates as ISO 8601 does.
const DATE_AND_TIME = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });
export const timeOfDay = (unixTime) => DATE_AND_TIME.format(unixTime * 1000);
export const clock = (date) => date.toLocaleTimeString("en-GB", { hour: "2-digit", minute: "2-digit", second: "2-digit", timeZoneName: "short" });

export function byteSize(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 3);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}
