// The header: health, navigation and the controls for the whole team.

import { openMessageForm, renderPostButton } from "./actions.js";
import { buildAddress } from "./address.js";
import { canReadMail, state } from "./api.js";
import { formatNumber, renderBadge, renderButton, renderName, renderSentence } from "./components.js";
import { getElement, html, patchChildren } from "./dom.js";
import { getAgentProblem } from "./views/agents.js";

const { a, span } = html;

const TABS = { "": "Overview", conversations: "Conversations", tasks: "Tasks", agents: "Agents", timeline: "Timeline" };

export function renderHealth(badges) {
  patchChildren(getElement("health"), badges.map(({ label, severity, href }) =>
    (href ? a({ href, class: `badge ${severity}` }, span(label)) : renderBadge(label, severity))));
  document.title = badges[0].severity === "success" ? "wake-daemon" : `${badges[0].label} · wake-daemon`;
}

// Green only if nothing is wrong with the daemon, a wake or an agent.
export function listHealthBadges({ status, attention }, isReady) {
  const badges = [];
  const itemCount = attention.items.length;
  if (!isReady) badges.push({ label: "Not delivering: see the daemon's log", severity: "error" });
  if (status.paused) badges.push({ label: "Paused", severity: "warning" });
  if (itemCount) {
    const label = `${formatNumber(itemCount)}${attention.more ? "+" : ""} need${itemCount === 1 ? "s" : ""} you`;
    badges.push({ label, severity: "warning", href: buildAddress("") });
  }
  const problemCounts = new Map();
  for (const problem of status.agents.map(getAgentProblem)) {
    if (problem) problemCounts.set(problem, (problemCounts.get(problem) ?? 0) + 1);
  }
  if (problemCounts.size) {
    const counts = [...problemCounts].map(([problem, count]) => `${formatNumber(count)} ${problem}`);
    badges.push({ label: `Agents: ${counts.join(", ")}`, severity: "neutral", href: buildAddress("agents") });
  }
  return badges.length ? badges : [{ label: "Running", severity: "success" }];
}

export function renderHeader(address, signOut) {
  const isPaused = state.overview.status.paused;
  patchChildren(getElement("controls"), [
    renderPostButton(isPaused ? "Resume all" : "Pause all", isPaused ? "resume" : "pause"),
    canReadMail() && renderButton("Write", () => openMessageForm(), { isPrimary: true }),
  ]);
  patchChildren(getElement("navigation"), Object.entries(TABS).map(([view, title]) =>
    a({ href: buildAddress(view), "aria-current": view === address.view && "page" }, title)));
  patchChildren(getElement("account"), [canReadMail() && renderName(state.session.agent), renderButton("Sign out", signOut)]);
  getElement("search").elements.search.placeholder = canReadMail() ? "Search words, @agent or id" : "Why? @agent or id";
  getElement("limited-access").hidden = canReadMail();
  patchChildren(getElement("limited-access"), renderSentence(
    "This sign-in has no access to mail: it cannot read bodies or notes, search, write, or change a Task."
    + " Run `wake-daemon dashboard` for one that can."));
}
