// Everything that changes the team: immediate actions, and the forms that ask for text first.

import { ApiError, canReadMail, postJson, state } from "./api.js";
import { capitalizeText, renderBody, renderButton, renderName, renderSentence, renderSubject } from "./components.js";
import { getElement, html } from "./dom.js";

const { button, datalist, div, form, h2, input, label, option, p, small, span, textarea } = html;

const TOAST_DURATION_MS = 8e3;
const draftForms = new Map(); // a form that was closed unsent keeps its text
let toastTimer;

export function showToast(text, durationMs = TOAST_DURATION_MS) {
  getElement("toast").replaceChildren(span(renderSentence(text)));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => getElement("toast").replaceChildren(), durationMs);
}

const describeError = (error) =>
  (error instanceof ApiError ? capitalizeText(error.message) : "The daemon did not answer, so this may not have been done.");
const requestRefresh = () => dispatchEvent(new Event("refresh"));

export function renderPostButton(text, path, { body, target, isPrimary } = {}) {
  async function handleClick(event) {
    if (event.detail > 1) return; // the second click of a double click would undo a toggle
    await postJson(path, body).catch((error) => showToast(describeError(error)));
    requestRefresh();
  }
  return renderButton(text, handleClick, { target, isPrimary });
}

function openForm({ key, title, context, fields, submitLabel, submit }) {
  const dialog = getElement("form-dialog");
  const errorText = p({ class: "colored error", role: "alert" });
  let isSubmitting = false;

  async function handleSubmit(event) {
    event.preventDefault();
    if (isSubmitting) return;
    isSubmitting = true;
    try {
      showToast(await submit(Object.fromEntries(new FormData(event.target))));
      draftForms.delete(key);
      dialog.close();
    } catch (error) {
      errorText.replaceChildren(span(renderSentence(describeError(error))));
    }
    isSubmitting = false;
    requestRefresh();
  }

  function handleKeyDown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
  }

  if (!draftForms.has(key)) {
    draftForms.set(key, form({ onsubmit: handleSubmit, onkeydown: handleKeyDown },
      h2({ id: "form-title" }, title), context, fields, errorText,
      div({ class: "heading" },
        small("Recorded as ", renderName(state.session.agent)),
        div({ class: "actions" },
          renderButton("Close", () => dialog.close()),
          button({ class: "button primary" }, submitLabel)))));
  }
  const agentNames = datalist({ id: "agent-names" }, state.overview.status.agents.map(({ id }) => option({ value: id })));
  dialog.replaceChildren(draftForms.get(key), agentNames);
  dialog.showModal();
  const textFields = [...dialog.querySelectorAll("input, textarea")];
  (textFields.find((field) => !field.value) ?? textFields.at(-1)).focus();
}

const renderAgentField = (text, value) =>
  label(text, input({ name: "to", value, required: true, list: "agent-names", autocomplete: "off", placeholder: "@name" }));
const renderTextField = (text, name, required = false) => label(text, textarea({ name, required, rows: 5, dir: "auto" }));
const renderCheckbox = (text, name) => label({ class: "checkbox" }, input({ type: "checkbox", name }), text);

export function openMessageForm({ to, subject, replyTo } = {}) {
  const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-"); // a retry sends once
  openForm({
    key: `write ${to} ${replyTo}`,
    title: replyTo ? "Reply" : "Write to an agent",
    fields: [
      renderAgentField("To", to),
      label("Subject", input({ name: "subject", value: subject, required: true, dir: "auto", autocomplete: "off" })),
      renderTextField("Message", "body"),
      div({ class: "actions" }, renderCheckbox("Send as a Task", "isTask"), renderCheckbox("High priority", "isUrgent")),
    ],
    submitLabel: "Send",
    async submit({ isTask, isUrgent, ...values }) {
      const priority = isUrgent ? "high" : "normal";
      const result = await postJson("console/messages", { ...values, task: Boolean(isTask), priority, replyTo, idempotencyKey });
      return result.warning ?? `Sent to ${values.to}.`;
    },
  });
}

const TASK_FORMS = {
  answer: {
    buttonLabel: "Answer", title: "Answer the question", submitLabel: "Send answer", confirmation: "Answered. The Task is Working again.",
    renderFields: () => renderTextField("Answer", "note", true),
  },
  assign: {
    buttonLabel: "Assign", title: "Assign to another agent", submitLabel: "Assign", confirmation: "Assigned. A copy replaces the Task.",
    renderFields: () => [renderAgentField("Agent"), renderTextField("Note (optional)", "note")],
  },
  cancel: {
    buttonLabel: "Cancel Task", title: "Cancel this Task", submitLabel: "Cancel Task", confirmation: "Canceled.",
    renderFields: () => renderTextField("Note (optional)", "note"),
  },
};

// `task` has an id and a subject, and the question if it needs input. Only a console token may act.
export function renderTaskButtons(actions, task) {
  return canReadMail() && actions.filter((action) => action in TASK_FORMS).map((action, index) => {
    const { buttonLabel, confirmation, renderFields, ...texts } = TASK_FORMS[action];
    const openTaskForm = () => openForm({
      ...texts,
      key: `${action} ${task.id} ${task.question}`,
      context: div({ class: "quotation" }, p({ class: "name" }, renderSubject(task.subject)), renderBody(task.question)),
      fields: renderFields(),
      async submit(values) {
        await postJson(`console/tasks/${encodeURIComponent(task.id)}/${action}`, values);
        return confirmation;
      },
    });
    return renderButton(buttonLabel, openTaskForm, { target: task.subject, isPrimary: index === 0 });
  });
}

// Return the note of the move by which `task` came to need input.
export const getQuestion = (task) => (task.task.state === "InputRequired" ? task.moves.at(-1)?.note : undefined);
