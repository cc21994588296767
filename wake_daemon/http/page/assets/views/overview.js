// The first view: what needs the person, what was finished since they last looked, and its cost.

import { getQuestion, renderPostButton, renderTaskButtons } from "../actions.js";
import { buildAddress } from "../address.js";
import { canReadMail, getJson, state } from "../api.js";
import {
  buildMessageAddress, capitalizeText, formatCount, formatNumber, formatTime, joinParts, renderAgentLink, renderBadge,
  renderBody, renderColumns, renderHeading, renderLinkButton, renderList, renderMetric, renderName, renderNoAgents,
  renderPanel, renderParties, renderPlaceholder, renderRow, renderSentence, renderSubject, renderTaskState, renderTime,
} from "../components.js";
import { html, svg } from "../dom.js";
import { getLastVisitEnd } from "../visits.js";

const { a, div, dl, p, small, span } = html;

const RELOAD_INTERVAL_MS = 3000;
const MAX_COST_ROWS = 6, MAX_PERSON_MESSAGES = 5;
const KINDS = {
  daemon: { label: "Daemon", severity: "error" },
  question: { label: "Question", severity: "info" },
  blocked: { label: "Open dialog" },
  stalled: { label: "Stalled" },
  budget: { label: "Budget spent", resumeLabel: "Refill budget" },
  limited: { label: "Usage limit" },
  failing: { label: "Failing", severity: "error" },
  dead: { label: "Dead wake", severity: "error" },
  disabled: { label: "Receiver gone", severity: "error", resumeLabel: "Turn back on" },
  autostart: { label: "Cannot start", severity: "error" },
  gone: { label: "Not running" },
  unrouted: { label: "No route" },
  paused: { label: "Paused", resumeLabel: "Resume" },
  long_turn: { label: "Long turn" },
};
// These alerts are attention items, so the notices omit them.
const NOTICE_EXCLUDED_KINDS = [...Object.keys(KINDS), "setting", "held", "unseen"];

let personMail = [];
let questionsByKey = new Map(); // each question is requested once
const getQuestionKey = (item) => `${item.id} ${item.since}`;

async function loadQuestions() {
  const items = state.overview.attention.items.filter((item) => item.kind === "question");
  const loadQuestion = async (item) => getQuestion(await getJson(`tasks/${encodeURIComponent(item.taskId)}`)) ?? "";
  questionsByKey = new Map(await Promise.all(items.map(async (item) =>
    [getQuestionKey(item), questionsByKey.get(getQuestionKey(item)) ?? await loadQuestion(item)])));
}

async function loadPersonMail(since) {
  const person = state.session.agent;
  const { entries } = await getJson("log", { agent: person, kind: "message", limit: 20 });
  return entries.filter(({ message, at }) => message.to === person && at >= since).reverse();
}

function renderAttentionButtons(item, { resumeLabel = "Retry now" }, subject) {
  const { actions = [], agent, eventId, taskId } = item;
  const target = subject ? `"${subject}" for ${agent}` : `for ${agent ?? "the team"}`;
  return [
    taskId && renderTaskButtons(actions, { id: taskId, subject, question: questionsByKey.get(getQuestionKey(item)) }),
    actions.includes("resume") && renderPostButton(resumeLabel, "resume", { body: { agent }, target, isPrimary: true }),
    actions.includes("retry") && renderPostButton("Retry", `dead/${eventId}/retry`, { target, isPrimary: true }),
    actions.includes("dismiss") && renderPostButton("Dismiss", `dead/${eventId}/dismiss`, { target }),
  ];
}

function renderAttentionItem(item) {
  const kind = KINDS[item.kind] ?? { label: capitalizeText(item.kind) };
  const { messages = [] } = item;
  // A button replaces the command of the remedy. A disabled route has a second remedy, a new URL.
  const showsRemedy = !item.actions || (item.taskId && !canReadMail()) || item.kind === "disabled";
  const question = questionsByKey.get(getQuestionKey(item));
  const traceId = item.eventId ?? item.taskId ?? item.agent;
  return renderRow(item.id, "attention",
    div({ class: "meta" },
      renderBadge(kind.label, kind.severity ?? "warning"),
      small(joinParts(item.since && renderTime(item.since), traceId && a({ href: buildAddress("why", traceId) }, "Why?")))),
    div({ class: "content" },
      messages.map(({ id, subject }) => p(a({ class: "name clamp", href: buildMessageAddress(id, item.taskId) }, renderSubject(subject)))),
      p({ class: messages.length ? "muted" : "" }, renderSentence(capitalizeText(item.problem))),
      question && div({ class: "quotation" }, renderBody(question)),
      showsRemedy && item.remedy && p({ class: "muted" }, renderSentence(capitalizeText(item.remedy)))),
    div({ class: "actions" }, renderAttentionButtons(item, kind, messages[0]?.subject)));
}

function renderAttention({ status, attention }) {
  const omitted = attention.more && renderPlaceholder("More questions, stalls or dead wakes appear as you resolve these.");
  if (attention.items.length) return renderPanel("attention", "", renderList(attention.items.map(renderAttentionItem)), omitted);
  return !status.agents.length && renderPanel("attention", "", renderNoAgents());
}

const renderMessageRow = (id, subject, href, details, badge) =>
  renderRow(id, "", div(a({ class: "name clamp", href }, renderSubject(subject)), small(details)), badge);

function renderEndedTasks({ tasks, taskCounts, tasksPartial, wakes, wakesPartial }, periodText) {
  const totalCount = Object.values(taskCounts).reduce((sum, count) => sum + count, 0);
  const formatMinimum = (count, noun, isPartial) => `${isPartial ? "at least " : ""}${formatCount(count, noun)}`;
  return renderPanel("finished", "Finished",
    p({ class: "answer muted" }, `${periodText}, ${formatMinimum(totalCount, "Task", tasksPartial)} ended,`
      + ` and the daemon sent ${formatMinimum(wakes, "wake", wakesPartial)}.`),
    renderList(tasks.map((task) => renderMessageRow(task.id, task.subject, buildMessageAddress(task.id, true),
      joinParts(renderParties(task.from, task.to), renderTime(task.movedAt, false)), renderTaskState(task.state)))),
    totalCount > tasks.length && renderPlaceholder(`These are the latest ${tasks.length}.`));
}

function renderCost(summary, periodTitle) {
  const { Completed: completedCount = 0, ...otherCounts } = summary.taskCounts;
  const agents = summary.agents.filter((agent) => agent.wakes);
  const renderAgentCost = ({ agent, wakes }) =>
    renderRow(agent, "cost", renderAgentLink(agent),
      svg.svg({ "aria-hidden": "true" }, svg.rect({ width: `${(100 * wakes) / agents[0].wakes}%`, height: "100%", rx: 3 })),
      span(formatNumber(wakes)));
  const otherStates = Object.entries(otherCounts).map(([name, count]) => `${formatNumber(count)} ${name.toLowerCase()}`);
  return renderPanel("cost", periodTitle,
    dl({ class: "metrics" },
      renderMetric("Tasks completed", completedCount, otherStates.length && `and ${otherStates.join(", ")}`, summary.tasksPartial),
      renderMetric("Wakes", summary.wakes, summary.failedTurns && `including ${formatCount(summary.failedTurns, "failed turn")}`, summary.wakesPartial)),
    renderList(agents.slice(0, MAX_COST_ROWS).map(renderAgentCost)),
    div({ class: "footer" },
      small(agents.length > MAX_COST_ROWS && `And ${formatCount(agents.length - MAX_COST_ROWS, "other agent")}`),
      renderLinkButton("Open the timeline", buildAddress("timeline"))));
}

function renderPersonMail(entries) {
  return entries.length && renderPanel("person-mail", "Mail to you",
    renderList(entries.slice(0, MAX_PERSON_MESSAGES).map(({ id, at, message }) =>
      renderMessageRow(id, message.subject, buildMessageAddress(id), joinParts(renderName(message.from), renderTime(at, false))))),
    div({ class: "footer" }, small(), renderLinkButton("All your mail", buildAddress("conversations", "", { agent: state.session.agent }))));
}

function renderNotices({ alerts }) {
  const notices = alerts.filter((alert) => !NOTICE_EXCLUDED_KINDS.includes(alert.kind));
  return notices.length && renderPanel("notices", "Notices", renderList(notices.map(({ text, raisedAt }) =>
    renderRow(text, "", div(p(renderSentence(capitalizeText(text))), small(renderTime(raisedAt)))))));
}

export const overviewView = {
  getDataVersion: (status) => `${status.head} ${Math.floor(Date.now() / RELOAD_INTERVAL_MS)}`,

  async load() {
    const since = getLastVisitEnd();
    const [summary] = await Promise.all([getJson("summary", { since }), canReadMail() && loadQuestions()]);
    // Not awaited, because the first request for mail builds its index. It fails with 404 until
    // the person has written or received a message.
    if (canReadMail()) loadPersonMail(summary.since).then((entries) => (personMail = entries), () => {});
    return { summary, hasVisited: Boolean(since) };
  },

  render(_, { summary, hasVisited }) {
    const { status, attention } = state.overview;
    const periodTitle = hasVisited ? "Since you last looked" : "In the last 24 hours";
    const periodText = hasVisited ? `${periodTitle} (${formatTime(new Date(summary.since), false)})` : periodTitle;
    let title = "Nothing needs you";
    if (attention.items.length) title = "Needs you";
    else if (status.paused) title = "The team is paused";
    return [
      renderHeading(title),
      renderColumns(
        [renderAttention(state.overview), renderEndedTasks(summary, periodText)],
        [renderCost(summary, periodTitle), canReadMail() && renderPersonMail(personMail), renderNotices(status)]),
    ];
  },
};
