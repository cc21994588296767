// The Task board, and one Task with its body, moves, notes and delivery.

import { getQuestion, renderTaskButtons } from "../actions.js";
import { buildAddress } from "../address.js";
import { canReadMail, getJson } from "../api.js";
import {
  buildMessageAddress, formatNumber, formatTaskState, getSeverity, joinParts, renderBody, renderColumns, renderHeading,
  renderLinkButton, renderList, renderPanel, renderParties, renderPlaceholder, renderRow, renderSubject, renderTime,
} from "../components.js";
import { html } from "../dom.js";
import { renderMessageFlags, renderMoveRow } from "./conversations.js";
import { getTraceVersion, loadTrace, renderTraceAnswer } from "./trace.js";

const { a, div, h3, li, section, small, span, ul } = html;

const OPEN_STATES = ["Submitted", "Working", "InputRequired"];
const CLOSED_COLUMN = "Recently closed";

const getColumn = (task) => (OPEN_STATES.includes(task.state) ? task.state : CLOSED_COLUMN);

const renderCard = (task) =>
  li({ "data-key": task.id }, a({ class: "card", href: buildMessageAddress(task.id, true) },
    span({ class: "clamp", dir: "auto" }, task.subject),
    small(renderParties(task.from, task.to)),
    getColumn(task) === CLOSED_COLUMN
      ? small({ class: `colored ${getSeverity(task.state)}` }, task.state)
      : task.priority === "high" && small({ class: "colored warning" }, "High priority")));

export const taskBoardView = {
  getDataVersion: (status) => status.head,
  load: () => getJson("tasks"),

  render(_, { tasks, more }) {
    const renderColumn = (column) => {
      const columnTasks = tasks.filter((task) => getColumn(task) === column);
      const count = column !== CLOSED_COLUMN && `${formatNumber(columnTasks.length)}${more ? "+" : ""}`;
      return section(
        h3({ class: getSeverity(column) }, span({ class: "dot" }), joinParts(formatTaskState(column), count)),
        ul({ "data-stack": true }, columnTasks.map(renderCard)));
    };
    return [
      renderHeading("Tasks", canReadMail() && renderLinkButton("List all Tasks", buildAddress("conversations", "", { kind: "task" }))),
      tasks.length
        ? div({ id: "board" }, [...OPEN_STATES, CLOSED_COLUMN].map(renderColumn))
        : renderPanel("no-tasks", "", renderPlaceholder(
          "No Tasks yet. Send one with `wake-daemon send --as @alice --to @bob --subject Review --task`")),
      more && renderPlaceholder("More Tasks are open than the board shows."),
    ];
  },
};

export const taskView = {
  needsMail: true,
  getDataVersion: getTraceVersion,

  async load({ id }) {
    const [task, trace] = await Promise.all([getJson(`tasks/${encodeURIComponent(id)}`), loadTrace(id)]);
    return { task, trace };
  },

  render(_, { task, trace }) {
    const { messageId: id, subject, task: { state, assignee, expiresAt } } = task;
    const actions = [...(state === "InputRequired" ? ["answer"] : []), ...(OPEN_STATES.includes(state) ? ["assign", "cancel"] : [])];
    const previousId = task.previousTaskIds?.at(-1);
    const details = joinParts(
      renderParties(task.from, assignee ?? task.to),
      renderTime(task.sentAt),
      expiresAt && span("expires ", renderTime(expiresAt)),
      a({ href: buildAddress("conversations", id) }, "Conversation"),
      previousId && a({ href: buildAddress("tasks", previousId) }, "Previous assignment"),
      task.nextTaskId && a({ href: buildAddress("tasks", task.nextTaskId) }, "Next assignment"));
    return [
      renderHeading(renderSubject(subject), renderTaskButtons(actions, { id, subject, question: getQuestion(task) })),
      renderColumns(
        renderPanel("task", "", renderList([
          renderRow(id, "entry", div(small(details), renderBody(task.body)), div({ class: "actions" }, renderMessageFlags(task))),
          task.moves.map(renderMoveRow),
        ])),
        renderPanel("trace", "Delivery", renderTraceAnswer(trace),
          div({ class: "footer" }, span(), renderLinkButton("Show every step", buildAddress("why", id))))),
    ];
  },
};
