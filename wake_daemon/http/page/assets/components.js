// Formatting, and the small elements that several views use.

import { buildAddress } from "./address.js";
import { canReadMail, state } from "./api.js";
import { flattenChildren, html } from "./dom.js";

const { a, bdi, button, code, dd, div, dt, h2, h3, li, p, section, small, span, time, ul } = html;

const STATES_BY_SEVERITY = {
  success: "idle sent seen read woken ready completed Completed",
  info: "busy drafting processing Working retried scheduled",
  warning: "paused blocked limited held retry unknown waiting unmatched interrupted InputRequired",
  error: "gone dead refused malformed failed Failed Expired Rejected",
};
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const MINUTE_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: "short", hourCycle: "h23" });
const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

export const getSeverity = (name) =>
  Object.keys(STATES_BY_SEVERITY).find((key) => STATES_BY_SEVERITY[key].split(" ").includes(name)) ?? "neutral";
// The daemon's clock, which may differ from the browser's.
export const getNow = () => Date.parse(state.overview.status.at);
export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const formatDate = (date) => DATE_FORMAT.format(date);
export const formatMinute = (date) => MINUTE_FORMAT.format(date);
export const formatTaskState = (name) => (name === "InputRequired" ? "Needs input" : String(name));
export const capitalizeText = (text) => text.replace(/^[a-z]/, (letter) => letter.toUpperCase());
export const joinParts = (...parts) => parts.filter(Boolean).flatMap((part, index) => (index ? [" · ", part] : [part]));

export function formatDuration(milliseconds) {
  const seconds = Math.max(milliseconds / 1000, 0);
  const [unit, unitSeconds] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(seconds / unitSeconds)} ${unit}`;
}

export function formatTime(date, hasSeconds = true) {
  const isToday = date.toDateString() === new Date(getNow()).toDateString();
  return (isToday ? "" : `${formatDate(date)}, `) + (hasSeconds ? TIME_FORMAT : MINUTE_FORMAT).format(date);
}

export function renderTime(at, hasSeconds = true) {
  const date = new Date(at ?? NaN);
  if (Number.isNaN(date.getTime())) return time();
  return time({ datetime: date.toISOString(), title: date.toString() }, formatTime(date, hasSeconds));
}

// A hint must open the daemon's stores, which a bare command may not.
export function renderCommand(command) {
  const flags = command.startsWith("wake-daemon ") && sessionStorage.storeFlags;
  return code(flags ? `${command} ${flags}` : command);
}

// For text that the daemon generates: backtick spans become code, and each @name is isolated, so
// that a right-to-left name cannot reorder the sentence.
export const renderSentence = (text) =>
  text.split(/`([^`]*)`/).map((part, index) =>
    (index % 2 ? renderCommand(part) : part.split(/(@[^\s,:;]+)/).map((word, position) => (position % 2 ? renderName(word) : word))));

export const renderName = (name) => bdi({ dir: "ltr" }, name === "AGENT:*" ? "everyone" : name ?? "unknown");
export const renderParties = (sender, recipient) => span(renderName(sender), " → ", renderName(recipient));
export const renderSubject = (subject) => bdi(subject || "(no subject)");
export const renderBody = (text) => text && div({ class: "body" }, text);
export const renderBadge = (label, severity = getSeverity(label)) => span({ class: `badge ${severity}` }, label);
export const renderTaskState = (name) => renderBadge(formatTaskState(name), getSeverity(name));
export const renderPlaceholder = (text) => p({ class: "placeholder" }, renderSentence(text));
export const renderNoAgents = () => renderPlaceholder("No agents yet. Add two with `wake-daemon agent add @alice @bob`");
export const renderMetric = (name, value, note, isMinimum) =>
  div(dt(name), dd(span({ class: "metric" }, formatNumber(value), isMinimum && "+"), note && small(note)));
export const renderLinkButton = (label, href) => a({ class: "button", href }, label);
export const renderAgentLink = (name) => a({ class: "name", href: buildAddress("agents", name) }, renderName(name));
// Without access to mail, a message's address leads to its delivery trace.
export const buildMessageAddress = (id, isTask) => buildAddress(canReadMail() ? (isTask ? "tasks" : "conversations") : "why", id);

// `target` completes the label for a screen reader, since a list has many equal buttons.
export const renderButton = (label, onclick, { target, isPrimary } = {}) =>
  button({ type: "button", class: `button${isPrimary ? " primary" : ""}`, "aria-label": target && `${label} ${target}`, onclick }, label);

export const renderStack = (...children) => div({ class: "stack", "data-stack": true }, children);
export const renderList = (rows) => ul({ class: "rows", "data-stack": true }, rows);
export const renderRow = (key, className, ...children) => li({ class: `row ${className}`, "data-key": key }, children);

export const renderPanel = (key, title, ...children) =>
  section({ id: key, class: "panel", "data-key": key, "aria-labelledby": title && `${key}-title` },
    title && h3({ id: `${key}-title` }, title), children);

export const renderHeading = (title, ...controls) =>
  div({ class: "heading", "data-key": "heading" },
    h2({ tabindex: -1 }, title),
    flattenChildren(controls).length && div({ class: "actions" }, controls));

export const renderColumns = (mainPanels, sidePanels) =>
  div({ class: "columns", "data-key": "columns" }, renderStack(mainPanels), renderStack(sidePanels));
