// The delivery trace of `why`: a view of its own, and a panel of the Task and agent views.

import { getJson, state } from "../api.js";
import {
  buildMessageAddress, capitalizeText, getSeverity, joinParts, renderBadge, renderHeading, renderLinkButton, renderList,
  renderName, renderPanel, renderPlaceholder, renderRow, renderSentence, renderSubject, renderTime,
} from "../components.js";
import { html } from "../dom.js";

const { a, div, li, ol, p, small, span } = html;

const RELOAD_INTERVAL_MS = 2000;

export const loadTrace = (id) => getJson(`why/${encodeURIComponent(id)}`);
export const getTraceVersion = (status) => `${status.head} ${Math.floor(Date.now() / RELOAD_INTERVAL_MS)}`;

// An event's description is written for a prompt. That alters a subject, so the views show it apart.
export function shortenDescription(text, sourceEventId) {
  if (sourceEventId?.startsWith("STALL:")) return "Notice of a stalled Task";
  return capitalizeText(text.replace(/: ".*" \(\S+\)$/s, "").replace(/^Task MESSAGE:\S+/, "Task"));
}

const renderStep = ({ at, kind, text }) =>
  li({ class: `step ${getSeverity(kind)}` }, span({ class: "dot" }),
    span(kind, " ", span({ class: "muted" }, renderSentence(text))), renderTime(at));

function renderTraceEntry(entry, trace, index) {
  const subject = entry.sourceEventId !== trace.id && entry.subject;
  const schedule = state.overview.status.schedules.find(({ scheduleId }) => entry.about.endsWith(`(${scheduleId})`));
  return renderRow(`${entry.sourceEventId} ${entry.agent} ${entry.route} ${index}`, "trace-entry",
    div(
      p({ class: "name" }, renderSentence(shortenDescription(entry.about, entry.sourceEventId) || entry.route || entry.agent)),
      subject && a({ class: "clamp", href: buildMessageAddress(entry.sourceEventId) }, renderSubject(subject)),
      schedule && p({ class: "clamp" }, renderSubject(schedule.description)),
      entry.about && small(joinParts(renderName(entry.agent), entry.route))),
    renderBadge(entry.fate),
    div({ class: "content" },
      ol(entry.steps.map(renderStep)),
      !trace.answer.startsWith(entry.answer) && p({ class: "muted" }, renderSentence(capitalizeText(entry.answer)))));
}

export const renderTraceAnswer = (trace) => p({ class: "answer" }, renderSentence(capitalizeText(trace.answer)));

export const renderTracePanel = (trace, title = "Delivery") =>
  renderPanel("trace", title,
    renderTraceAnswer(trace),
    renderList(trace.chapters.map((entry, index) => renderTraceEntry(entry, trace, index))),
    trace.partial && renderPlaceholder("There are more entries than this list shows."));

export const traceView = {
  getDataVersion: getTraceVersion,
  load: ({ id }) => loadTrace(id),

  render(_, trace) {
    const subject = trace.chapters.find((entry) => entry.sourceEventId === trace.id)?.subject;
    const address = subject && buildMessageAddress(trace.id, trace.kind === "task");
    return [
      renderHeading(["Why: ", subject ? renderSubject(subject) : renderName(trace.id)],
        address && !address.startsWith("#/why") && renderLinkButton(`Open the ${trace.kind === "task" ? "Task" : "message"}`, address)),
      renderTracePanel(trace, ""),
    ];
  },
};
