// Keeps the page live: asks the server, shows its answer or the trouble, and signs in and out.

import { element, patch } from "./dom.js";
import { hideTip, refreshTip } from "./grid.js";
import { jobView, loadJob } from "./job.js";
import { jobsView, loadJobs } from "./jobs.js";
import { faint, stateOf, strong } from "./parts.js";
import { linkTo, place } from "./place.js";
import { PAGE_LENGTH_MAX, token } from "./server.js";
import { capitalised, clock } from "./words.js";

const REFRESH_MS = 1000;
const OVERDUE_MS = 3000;
const TYPING_MS = 100;

const byId = (id) => document.getElementById(id);
const jobName = () => place().get("job") || null;

let shown = null; // the latest answer, with the job that it is about and its time
let trouble = null; // why the latest request failed
let turn = 0; // An answer counts only if no later request has begun.
let timer;
let offeredJob = null; // the one that the form for signing in was last filled for
let scrollWanted = null; // after Back, until the page is there again

function refreshIn(milliseconds) {
  turn++;
  clearTimeout(timer);
  timer = setTimeout(refresh, milliseconds);
}

async function refresh() {
  const [ownTurn, name] = [turn, jobName()];
  // A frozen server or a cut network refuses nothing, so the notice does not wait for the request to fail.
  const overdue = setTimeout(() => ownTurn === turn && show(shown, new Error("overdue")), OVERDUE_MS);
  const answer = await (name ? loadJob(name) : loadJobs()).catch((error) => error);
  clearTimeout(overdue);
  if (ownTurn !== turn) return;

  // A long list costs the server more, so it is fetched less often.
  const pages = Math.ceil(answer.length / PAGE_LENGTH_MAX) || 1;
  if (answer.status !== 401 && !document.hidden) refreshIn(REFRESH_MS * pages);
  if (answer instanceof Error) show([401, 403, 404].includes(answer.status) ? null : shown, answer);
  else show({ name, answer, at: new Date() }, null);
  refreshTip();
  if (answer.status === 401) focusSignIn();
}

function show(answer, error) {
  [shown, trouble] = [answer, error];
  render();
}

function render() {
  const name = jobName();
  if (shown?.name !== name) shown = null;
  const needsToken = trouble?.status === 401;
  const isStale = Boolean(shown && trouble);
  const notice = trouble && !(needsToken && !token.get()) && (trouble.status ? `${capitalised(trouble.message)}.` : "The server does not answer.");

  patch(byId("trouble"), notice && [strong(notice), isStale && ` What you see is from ${clock(shown.at)}.`, !needsToken && " The page keeps trying."]);
  patch(byId("updated"), shown && `updated ${clock(shown.at)}`);
  byId("sign-in").hidden = !needsToken;
  byId("sign-out").hidden = !token.get() || (needsToken && !token.isOfJob());
  byId("token").required = !token.isOfJob(); // That may lack only its job's name.
  byId("view").classList.toggle("stale", isStale);
  const mark = isStale ? "not live" : name && shown && stateOf(shown.answer.job);
  document.title = [mark, name, "rdzv"].filter(Boolean).join(" · ");

  const empty = !needsToken && [name && element("h1", {}, name), !trouble && faint("Loading…")];
  patch(byId("view"), element("div", { key: `of ${name ?? ""}` }, shown ? (name ? jobView : jobsView)(shown.answer) : empty));
  if (shown && scrollWanted !== null) {
    scrollTo(0, scrollWanted);
    scrollWanted = null;
  }
}

function focusSignIn() {
  if (!byId("job").value || offeredJob !== jobName()) byId("job").value = jobName() ?? "";
  offeredJob = jobName();
  if (document.activeElement.tagName !== "INPUT") byId(token.isOfJob() && !jobName() ? "job" : "token").focus();
}

function startAfresh() {
  hideTip();
  show(null, null);
  refreshIn(0);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const [text, job] = [byId("token").value.trim(), byId("job").value.trim()];
  if (text) token.set(text);
  if ((job || null) !== jobName()) history.pushState(null, "", linkTo(job ? { job } : {}));
  document.activeElement.blur();
  event.target.reset();
  startAfresh();
};
byId("sign-out").onclick = () => {
  token.forget();
  startAfresh();
};
// The browser would restore the position at once, when the page is still empty.
history.scrollRestoration = "manual";
scrollWanted = history.state?.scroll ?? null;
const noteScroll = () => scrollWanted === null && history.replaceState({ scroll: scrollY }, "");
addEventListener("scrollend", noteScroll);
addEventListener("click", noteScroll, true);
addEventListener("hashchange", () => {
  hideTip();
  scrollWanted = history.state?.scroll ?? 0;
  if (!byId("sign-in").hidden) byId("job").value = offeredJob = jobName();
  show(shown, trouble?.status ? null : trouble); // A refusal was about the last address.
  refreshIn(0);
});
addEventListener("adjust", () => {
  render();
  if (jobName()) refreshIn(TYPING_MS); // The list of jobs is all here already.
});
addEventListener("resize", render);
document.addEventListener("visibilitychange", () => document.hidden || refreshIn(0));
startAfresh();
