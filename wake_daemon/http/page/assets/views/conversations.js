// The team's messages and Task moves: a searchable list, and one conversation. Nothing is marked read.

import { openMessageForm } from "../actions.js";
import { buildAddress } from "../address.js";
import { getJson, state } from "../api.js";
import {
  buildMessageAddress, formatTaskState, joinParts, renderBadge, renderBody, renderButton, renderHeading, renderLinkButton,
  renderList, renderName, renderPanel, renderParties, renderPlaceholder, renderRow, renderStack, renderSubject,
  renderTaskState, renderTime,
} from "../components.js";
import { html } from "../dom.js";

const { a, bdi, div, mark, option, p, select, small, span } = html;

const EXCERPT_LENGTH = 600; // more than the two lines that are visible
const EXCERPT_LEAD_LENGTH = 40; // before the first match
const KIND_LABELS = { "": "Everything", message: "Messages", task: "Tasks", move: "Task moves" };

function buildSearchPattern(search = "") {
  const words = search.match(/[^\s"]+/g)?.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return words && new RegExp(`(${words.join("|")})`, "iu");
}

const highlightMatches = (text, pattern) =>
  (pattern ? text.split(pattern).map((part, index) => (index % 2 ? mark(part) : part)) : text);

function renderExcerpt(text, pattern) {
  const matchIndex = pattern ? text.search(pattern) : -1;
  let start = 0;
  if (matchIndex > 0) { // start at the match's line or at a word, so that no character is split
    start = text.lastIndexOf("\n", matchIndex) + 1;
    const spaceIndex = text.indexOf(" ", matchIndex - EXCERPT_LEAD_LENGTH);
    if (matchIndex - start > EXCERPT_LEAD_LENGTH) start = spaceIndex >= 0 && spaceIndex < matchIndex ? spaceIndex : matchIndex;
  }
  const excerpt = text.slice(start, start + EXCERPT_LENGTH).trim().replace(/\n\s+/g, "\n");
  return p({ class: "muted clamp excerpt" }, start > 0 && "…", highlightMatches(excerpt, pattern));
}

const renderMove = (move) => span(renderName(move.actor), ` moved it to ${formatTaskState(move.newState)}`);

export const renderMessageFlags = (message) => [
  message.priority === "high" && renderBadge("High priority", "warning"),
  message.wakeSuppressed && renderBadge("Quiet", "neutral"),
  message.task && renderTaskState(message.task.state),
];

function renderListEntry({ id, at, message, move }, pattern) {
  const text = move ? move.note : message.body;
  return renderRow(id, "entry",
    div(
      a({ class: `clamp${move ? "" : " name"}`, href: buildMessageAddress(message.messageId, message.task) },
        bdi(highlightMatches(message.subject || "(no subject)", pattern))),
      small(joinParts(move ? renderMove(move) : renderParties(message.from, message.to), renderTime(at))),
      text && renderExcerpt(text, pattern)),
    div({ class: "actions" }, !move && renderMessageFlags(message)));
}

function renderFilter(label, name, labelsByValue, query) {
  const onchange = (event) => (location.hash = buildAddress("conversations", "", { ...query, before: "", [name]: event.target.value }));
  return select({ "aria-label": label, onchange }, Object.entries(labelsByValue).map(([value, text]) =>
    Object.assign(option({ selected: value === (query[name] ?? "") }, text), { value })));
}

function renderPaging(view, id, query, nextBefore) {
  return (nextBefore || query.before) && div({ class: "footer" },
    span(query.before && renderLinkButton("Newest", buildAddress(view, id, { ...query, before: "" }))),
    nextBefore && renderLinkButton("Older", buildAddress(view, id, { ...query, before: nextBefore })));
}

export const conversationListView = {
  needsMail: true,
  getDataVersion: (status) => status.head,

  load({ query: { search, agent, kind, before } }) {
    // An agent's name selects all of its mail, which includes broadcasts that do not contain it.
    const isAgentName = !agent && state.overview.status.agents.some(({ id }) => id === search);
    return getJson("log", isAgentName ? { agent: search, kind, before } : { search, agent, kind, before });
  },

  render({ query }, { entries, nextBefore }) {
    const pattern = buildSearchPattern(query.search);
    const agentNames = [...state.overview.status.agents.map(({ id }) => id), state.session.agent, query.agent].filter(Boolean);
    const hasFilter = query.search || query.agent || query.kind;
    return [
      renderHeading(query.search ? ["Results for ", bdi(`“${query.search}”`)] : "Conversations",
        renderFilter("Agent", "agent", { "": "All agents", ...Object.fromEntries(agentNames.map((name) => [name, name])) }, query),
        renderFilter("Kind", "kind", KIND_LABELS, query)),
      renderPanel("entries", "",
        renderList(entries.toReversed().map((entry) => renderListEntry(entry, pattern))),
        !entries.length && renderPlaceholder(hasFilter ? "No message or note matches." : "No mail yet. Write to an agent, and it appears here."),
        !entries.length && query.search && div({ class: "footer" },
          small("It may be the id of a wake, an event or a timer."), renderLinkButton("Ask why", buildAddress("why", query.search))),
        renderPaging("conversations", "", query, nextBefore)),
    ];
  },
};

export const renderMoveRow = (move) =>
  renderRow(move.sourceEventId, "entry", div(small(joinParts(renderMove(move), renderTime(move.at))), renderBody(move.note)));

function renderReplyButton(message) {
  const to = message.from === state.session.agent ? message.to : message.from;
  const subject = /^Re: /i.test(message.subject) ? message.subject : `Re: ${message.subject}`;
  return renderButton("Reply", () => openMessageForm({ to, subject, replyTo: message.messageId }), { target: `to ${to}` });
}

function renderConversationEntry({ id, at, message, move }, selectedId) {
  if (move) return renderMoveRow(move);
  return renderRow(id, `entry${id === selectedId ? " selected" : ""}`,
    div(
      p({ class: "name" }, message.task ? a({ href: buildAddress("tasks", id) }, renderSubject(message.subject)) : renderSubject(message.subject)),
      small(joinParts(renderParties(message.from, message.to), renderTime(at), message.readAt && "read",
        a({ href: buildAddress("why", id) }, "Delivery"))),
      renderBody(message.body)),
    div({ class: "actions" }, renderMessageFlags(message), renderReplyButton(message)));
}

export const conversationView = {
  needsMail: true,
  getDataVersion: (status) => status.head,

  async load({ id, query: { before } }) {
    const page = await getJson("log", { conversation: id, before });
    const isSelected = (entry) => entry.id === id;
    if (page.more && !before && !page.entries.some(isSelected)) { // it is older than this page
      page.selectedEntry = (await getJson("log", { conversation: id, search: id })).entries.find(isSelected);
    }
    return page;
  },

  render({ id, query }, { entries, nextBefore, selectedEntry }) {
    const selectedId = entries.length > 1 && id;
    return [
      renderHeading("Conversation"),
      renderStack(
        selectedEntry && renderPanel("selected", "", renderList(renderConversationEntry(selectedEntry, id))),
        renderPanel("entries", selectedEntry && "Latest in this conversation",
          renderPaging("conversations", id, query, nextBefore),
          renderList(entries.map((entry) => renderConversationEntry(entry, selectedId))))),
    ];
  },
};
