// Every agent with its routes, those with a problem first, and one agent with its trace.

import { openMessageForm, renderPostButton } from "../actions.js";
import { buildAddress } from "../address.js";
import { canReadMail, state } from "../api.js";
import {
  formatCount, formatDuration, formatNumber, getNow, joinParts, renderAgentLink, renderBadge, renderButton, renderColumns,
  renderHeading, renderLinkButton, renderList, renderMetric, renderName, renderNoAgents, renderPanel, renderParties,
  renderPlaceholder, renderRow, renderSentence, renderStack, renderSubject, renderTime,
} from "../components.js";
import { html } from "../dom.js";
import { getTraceVersion, loadTrace, renderTracePanel } from "./trace.js";

const { a, div, dl, input, p, small, span } = html;

const PAGE_SIZE = 200;
const MAX_UNREAD_COUNT = 1000; // the daemon stops counting there
const TURN_RESULTS = ["completed", "failed", "interrupted"];
const ROUTINE_HOLDS = [undefined, "gather", "busy", "turn", "drafting"];
const FAILING_HOLDS = ["retry", "unknown", "failed", "disabled"];
const BUDGET_HOLDS = ["agent-budget", "team-budget"];

const hasHold = (agent, holds) => agent.routes.some((route) => holds.includes(route.hold));

// Return why `agent` cannot be woken as usual, or undefined.
export function getAgentProblem(agent) {
  if (["gone", "blocked", "limited"].includes(agent.state)) return agent.state;
  if (hasHold(agent, ["gone"])) return "gone";
  if (hasHold(agent, FAILING_HOLDS) || agent.routes.some((route) => route.dead)) return "failing";
  if (hasHold(agent, BUDGET_HOLDS)) return "over budget";
  if (agent.routes.every((route) => route.unserved)) return "with no route";
  return agent.paused ? "paused" : undefined;
}

function renderRoute(route) {
  const formatAge = (at) => formatDuration(getNow() - Date.parse(at));
  const waiting = route.waiting && `${formatNumber(route.waiting)} waiting${route.waitingSince ? ` for ${formatAge(route.waitingSince)}` : ""}`;
  const processing = route.processing && `Processing a wake · ${formatCount(route.waiting ?? 0, "event")} pending`;
  const holdReason = route.unserved ?? route.reason ?? (route.sending && "sending");
  const summary = joinParts(processing || waiting, holdReason, route.dead && formatCount(route.dead, "dead wake")).join("");
  const turnCounts = TURN_RESULTS.filter((result) => route[result]).map((result) => `${formatNumber(route[result])} ${result}`);
  let severity = !route.unserved && ROUTINE_HOLDS.includes(route.hold) ? "info" : "warning";
  if (route.dead) severity = "error";
  return div({ class: "route" },
    p({ class: summary && `colored ${severity}` }, renderSentence(summary || "Nothing waits")),
    small(joinParts(route.label + (route.host ? ` on ${route.host}` : ""),
      route.lastWakeAt ? `woken ${formatAge(route.lastWakeAt)} ago` : "never woken")),
    turnCounts.length && small(`Turns: ${turnCounts.join(", ")}`));
}

function renderAgent(agent) {
  const options = { body: { agent: agent.id }, target: agent.id };
  const stateName = agent.paused || state.overview.status.paused ? "paused" : agent.state;
  // Resuming also refills the agent's budget and retries at once.
  const retryLabel = hasHold(agent, ["agent-budget"]) ? "Refill budget" : hasHold(agent, [...FAILING_HOLDS, "limited"]) && "Retry now";
  return renderRow(agent.id, "agent",
    div({ class: "identity" }, renderAgentLink(agent.id),
      div({ class: "meta", title: agent.evidence },
        stateName === "unknown" ? renderBadge("no report", "neutral") : renderBadge(stateName),
        small(`${formatNumber(agent.unread)}${agent.unread >= MAX_UNREAD_COUNT ? "+" : ""} unread`))),
    div({ class: "content" },
      agent.routes.map(renderRoute),
      !agent.routes.length && p({ class: "colored warning" }, "Nothing can wake it: it has no route")),
    div({ class: "actions" },
      renderPostButton(agent.paused ? "Resume" : "Pause", agent.paused ? "resume" : "pause", options),
      !agent.paused && retryLabel && renderPostButton(retryLabel, "resume", options)));
}

function renderTotals(status) {
  return renderPanel("totals", "Totals", dl({ class: "metrics" },
    renderMetric("Wakes delivered", status.wakes, `for ${formatCount(status.delivered, "event")}`),
    renderMetric("Turns saved", status.turnsSaved, "against one per event"),
    renderMetric("Events waiting", status.waiting, status.behind && `and ${formatCount(status.behind, "log row")}`),
    renderMetric("Dead wakes", status.dead)));
}

function renderSchedules({ schedules, timers, watches }) {
  const omittedCount = timers + watches - schedules.length;
  return schedules.length && renderPanel("schedules", "Timers and watches",
    renderList(schedules.map((schedule) => renderRow(schedule.scheduleId, "",
      div(a({ class: "name clamp", href: buildAddress("why", schedule.scheduleId) }, renderSubject(schedule.description)),
        small(joinParts(renderParties(schedule.from, schedule.to), (schedule.cron || schedule.intervalSeconds) && "repeats", schedule.lastError))),
      schedule.nextRunAt ? renderTime(schedule.nextRunAt) : renderBadge("watching", "info")))),
    omittedCount > 0 && renderPlaceholder(`And ${formatNumber(omittedCount)} more. See \`wake-daemon schedule list\``));
}

const renderHosts = ({ hosts }) =>
  hosts.length && renderPanel("hosts", "Hosts", renderList(hosts.map(({ id, host, pid }) =>
    renderRow(id, "", div(span({ class: "name" }, host), small(`pid ${pid}`)), renderBadge("holds a lease", "neutral")))));

export const agentListView = {
  render({ query }) {
    const { status } = state.overview;
    const filter = (query.filter ?? "").trim().toLowerCase(), limit = Number(query.limit) || PAGE_SIZE;
    const matches = status.agents.filter((agent) =>
      `${agent.id} ${agent.state} ${getAgentProblem(agent) ?? ""}`.toLowerCase().includes(filter));
    const sortedAgents = [...matches.filter(getAgentProblem), ...matches.filter((agent) => !getAgentProblem(agent))];
    const oninput = (event) => location.replace(buildAddress("agents", "", { filter: event.target.value }));
    const countText = `${filter ? `${formatNumber(matches.length)} of ` : ""}${formatCount(status.agents.length, "agent")}`;
    return [
      renderHeading(countText,
        input({ type: "search", value: query.filter, dir: "auto", "aria-label": "Filter agents", placeholder: "Filter by name or state", oninput })),
      renderColumns(
        renderPanel("agents", "",
          renderList(sortedAgents.slice(0, limit).map(renderAgent)),
          !status.agents.length && renderNoAgents(),
          status.agents.length && !matches.length && renderPlaceholder("No agent matches."),
          matches.length > limit && div({ class: "footer" }, small(`${formatNumber(matches.length - limit)} more`),
            renderLinkButton("Show more", buildAddress("agents", "", { ...query, limit: limit + PAGE_SIZE })))),
        [renderTotals(status), renderSchedules(status), renderHosts(status)]),
    ];
  },
};

export const agentView = {
  getDataVersion: getTraceVersion,
  load: ({ id }) => loadTrace(id),

  render(_, trace) {
    const agent = state.overview.status.agents.find(({ id }) => id === trace.id);
    return [
      renderHeading(renderName(trace.id),
        renderLinkButton("Timeline", buildAddress("timeline", "", { agent: trace.id })),
        canReadMail() && [
          renderLinkButton("Mail", buildAddress("conversations", "", { agent: trace.id })),
          renderButton("Write", () => openMessageForm({ to: trace.id }), { target: `to ${trace.id}`, isPrimary: true }),
        ]),
      renderStack(agent && renderPanel("agents", "", renderList(renderAgent(agent))), renderTracePanel(trace)),
    ];
  },
};
