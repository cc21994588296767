// Signs in, polls the daemon, and shows the view that the address names.
//
// A view is an object with `render(address, data)`. If it needs more than the overview, it also has
// `load(address)`, which is called again whenever `getDataVersion(status)` changes.

import { showToast } from "./actions.js";
import { buildAddress, parseAddress } from "./address.js";
import { ApiError, canReadMail, getJson, sendRequest, state } from "./api.js";
import { capitalizeText, formatTime, renderCommand, renderHeading, renderPanel, renderPlaceholder } from "./components.js";
import { getElement, html, patchChildren } from "./dom.js";
import { listHealthBadges, renderHeader, renderHealth } from "./header.js";
import { agentListView, agentView } from "./views/agents.js";
import { conversationListView, conversationView } from "./views/conversations.js";
import { overviewView } from "./views/overview.js";
import { taskBoardView, taskView } from "./views/tasks.js";
import { timelineView } from "./views/timeline.js";
import { traceView } from "./views/trace.js";
import { recordVisit } from "./visits.js";

const { h2, p, small } = html;

// A stopped daemon appears live for at most MAX_POLL_DELAY_MS + STALE_AFTER_MS.
const MIN_POLL_DELAY_MS = 1000, MAX_POLL_DELAY_MS = 2000, HIDDEN_POLL_DELAY_MS = 30e3;
const STALE_AFTER_MS = 2500;
const SIGN_OUT_TIMEOUT_MS = 3000;
const VIEWS = new Map([
  ["", { list: overviewView }],
  ["conversations", { list: conversationListView, detail: conversationView }],
  ["tasks", { list: taskBoardView, detail: taskView }],
  ["agents", { list: agentListView, detail: agentView }],
  ["timeline", { list: timelineView }],
  ["why", { detail: traceView }],
]);

let current; // the address, its view, and what has been loaded for it
let pollTimer, latestPollId = 0;

// The current view.

function renderView() {
  const { address, view, data, error, isRendered } = current;
  let content;
  if (error) content = renderMessage(error.status === 404 ? "Not found" : "Cannot show this", capitalizeText(error.message));
  else if (view.load && !data) return;
  else content = view.render(address, data);
  const container = getElement("view");
  if (current.isNewPage && !isRendered) container.replaceChildren();
  patchChildren(container, content, isRendered);
  container.removeAttribute("aria-busy");
  if (current.movesFocus && !isRendered) {
    container.querySelector("h2").focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  current.isRendered = true;
}

const renderMessage = (title, text) => [renderHeading(title), renderPanel("message", "", renderPlaceholder(text))];

async function updateView() {
  const target = current;
  if (!target.view) target.error = new ApiError("this address names no view.", 404);
  else if (target.view.needsMail && !canReadMail()) target.error = new ApiError("this sign-in has no access to mail.", 403);
  else if (target.view.load) loadViewData(target);
  if (!target.view?.rendersOnlyOnLoad) renderView();
}

// Not awaited by the poll, so a slow view does not delay the header.
async function loadViewData(target) {
  const dataVersion = target.view.getDataVersion(state.overview.status);
  if (target.isLoading || target.dataVersion === dataVersion) return;
  target.isLoading = true;
  try {
    Object.assign(target, { data: await target.view.load(target.address), dataVersion, error: null });
  } catch (error) {
    if (error instanceof ApiError) target.error = error; // otherwise the poll reports the outage
  }
  target.isLoading = false;
  if (target === current && state.overview) renderView();
}

function showAddress() {
  const address = parseAddress(), previous = current?.address;
  const isNewPage = !current?.isRendered || previous.view !== address.view || previous.id !== address.id;
  const movesFocus = Boolean(previous) && (isNewPage || previous.query.before !== address.query.before);
  const searchInput = getElement("search").elements.search;
  current = { address, view: VIEWS.get(address.view)?.[address.id ? "detail" : "list"], isNewPage, movesFocus };
  searchInput.value = address.query.search ?? "";
  getElement("view").setAttribute("aria-busy", "true");
  if (state.overview) {
    renderHeader(address, signOut);
    updateView();
  }
}

// Polling.

function markStale(label) {
  renderHealth([{ label, severity: "error" }]);
  document.body.classList.add("stale");
  if (!state.overview) return;
  getElement("stale-notice").textContent = `Out of date. This page shows the state at ${formatTime(new Date(state.overview.status.at))}.`;
  getElement("stale-notice").hidden = false;
}

async function loadOverview(pollId) {
  const [session, overview, readiness] = await Promise.all([
    state.session ?? getJson("session"),
    getJson("overview"),
    fetch("readyz", { signal: AbortSignal.timeout(HIDDEN_POLL_DELAY_MS) }),
  ]);
  if (pollId !== latestPollId) return;
  const isFirstLoad = !state.overview;
  Object.assign(state, { session, overview });
  sessionStorage.storeFlags = overview.storeFlags;
  if (isFirstLoad && !document.hidden) recordVisit();
  document.body.className = "authenticated";
  getElement("stale-notice").hidden = getElement("sign-in").hidden = true;
  renderHealth(listHealthBadges(overview, readiness.ok));
  renderHeader(current.address, signOut);
  updateView();
}

async function pollDaemon() {
  clearTimeout(pollTimer);
  const pollId = ++latestPollId, startedAt = performance.now();
  if (sessionStorage.token) {
    const staleTimer = setTimeout(() => state.overview && markStale("Not responding"), STALE_AFTER_MS);
    await loadOverview(pollId).catch((error) => {
      if (pollId !== latestPollId || !sessionStorage.token) return;
      markStale(error instanceof ApiError ? "The daemon reports an error" : "Not connected");
      if (error instanceof ApiError) showToast(capitalizeText(error.message));
    });
    clearTimeout(staleTimer);
  }
  if (!sessionStorage.token) {
    showSignIn();
  } else if (pollId === latestPollId) {
    const delayMs = Math.min(Math.max(4 * (performance.now() - startedAt), MIN_POLL_DELAY_MS), MAX_POLL_DELAY_MS);
    pollTimer = setTimeout(pollDaemon, document.hidden ? HIDDEN_POLL_DELAY_MS : delayMs);
  }
}

// The session.

function showSignIn() {
  Object.assign(state, { session: null, overview: null });
  document.body.className = "";
  getElement("form-dialog").close();
  getElement("view").replaceChildren();
  getElement("stale-notice").hidden = true;
  getElement("sign-in").hidden = false;
  patchChildren(getElement("sign-in"), [
    h2("Sign in from your terminal"),
    p("This command opens the dashboard with a link that works once:"),
    p(renderCommand("wake-daemon dashboard")),
    !("storeFlags" in sessionStorage) && small("Add the daemon's --db, --state-dir or --config option, if it has one."),
  ]);
  renderHealth([{ label: "Signed out", severity: "neutral" }]);
}

async function signOut() {
  try {
    await sendRequest("DELETE", "v1/session", { timeoutMs: SIGN_OUT_TIMEOUT_MS });
    delete sessionStorage.token;
  } catch {
    if (sessionStorage.token) {
      showToast("You are still signed in, because the daemon did not end the session."
        + ` Try again, or run \`wake-daemon token revoke ${state.session.id}\``, 60e3);
    }
  }
  await pollDaemon();
}

// A fragment that does not start with "/" is the token of a sign-in link.
async function handleLocationChange() {
  const linkToken = /^#[^/]/.test(location.hash) && location.hash.slice(1);
  if (linkToken) {
    history.replaceState(null, "", location.pathname);
    try {
      sessionStorage.token = (await sendRequest("POST", "v1/session", { token: linkToken })).token;
      Object.assign(state, { session: null, overview: null });
    } catch (error) {
      showToast(error instanceof ApiError ? "That link has been used, or has expired." : "The daemon is not responding.");
    }
  }
  showAddress();
  if (!state.overview) await pollDaemon();
}

getElement("search").addEventListener("submit", (event) => {
  event.preventDefault();
  const search = event.target.elements.search.value.trim();
  const { view, query: { agent, kind } } = current.address;
  const filters = view === "conversations" ? { agent, kind } : {};
  if (canReadMail()) location.hash = buildAddress("conversations", "", { search, ...filters });
  else if (search) location.hash = buildAddress("why", search);
});
for (const type of ["pointerdown", "keydown", "wheel"]) addEventListener(type, () => state.overview && recordVisit());
document.addEventListener("visibilitychange", () => document.hidden || pollDaemon());
addEventListener("refresh", pollDaemon);
addEventListener("hashchange", handleLocationChange);
handleLocationChange();
