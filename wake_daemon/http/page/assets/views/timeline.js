// The timeline: a lane for each agent, and the same spans as a table for the selected one.

import { buildAddress } from "../address.js";
import { getJson, state } from "../api.js";
import {
  capitalizeText, formatCount, formatDate, formatDuration, formatMinute, formatNumber, formatTime, getSeverity, joinParts,
  renderHeading, renderLinkButton, renderList, renderName, renderPanel, renderPlaceholder, renderRow, renderSentence,
  renderStack, renderSubject, renderTime,
} from "../components.js";
import { html, svg } from "../dom.js";
import { shortenDescription } from "./trace.js";

const { a, caption, div, li, nav, p, small, span, table, tbody, td, th, thead, tr, ul } = html;

const RELOAD_INTERVAL_MS = 5000;
const MAX_TABLE_ROWS = 200, MAX_IDLE_LANES = 250, MAX_TICK_COUNT = 6;
const MIN_FITTED_MS = 5 * 60e3, DAY_MINUTES = 1440;
const TICK_MINUTES = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, DAY_MINUTES, 2 * DAY_MINUTES, 7 * DAY_MINUTES, 70 * DAY_MINUTES];
const DURATION_LABELS = { "": "Recent", "1h": "1 h", "12h": "12 h", "1d": "24 h", "7d": "7 d" };
// Each kind differs in shape as well as in color. `y` and `height` are pixels in a lane of 36.
const SPAN_KINDS = {
  turn: { label: "Turn", y: 10, height: 16 },
  wake: { label: "Wake", y: 12, height: 12 },
  wait: { label: "Wait", y: 16, height: 4 },
  failed_turn: { label: "Failed turn", y: 6, height: 24 },
  failure: { label: "Failed attempt", y: 6, height: 24 },
};
const DECISION_LABELS = {
  sent: "was woken", held: "has to wait", retry: "was not reached", unknown: "may have been woken",
  refused: "refused a wake", dropped: "was spared a wake", dead: "has a dead wake", retried: "gets a dead wake again",
  dismissed: "had a dead wake dismissed", processing: "started a turn", completed: "completed its turn",
  failed: "had a turn fail", interrupted: "was interrupted", malformed: "A malformed row was skipped",
};

const isInstant = ({ kind }) => kind === "wake" || kind === "failure";
const formatSpanLength = (item) => (isInstant(item) ? "" : formatDuration((item.end - item.start) * 1000) + (item.ongoing ? " so far" : ""));

function describeLane(spans) {
  const counts = Object.entries(SPAN_KINDS).map(([kind, { label }]) => {
    const count = spans.filter((item) => item.kind === kind).length;
    return count && formatCount(count, label.toLowerCase());
  });
  return counts.filter(Boolean).join(", ") || "no activity";
}

// Without a chosen duration, the axis starts just before the first span.
function getPeriod(activity, query) {
  const since = Date.parse(activity.since), end = Date.parse(activity.until);
  if (query.duration) return { start: since, end };
  const firstStart = activity.lanes.reduce((earliest, lane) => Math.min(earliest, lane.spans[0].start * 1000), end);
  return { start: Math.max(since, end - Math.max(1.03 * (end - firstStart), MIN_FITTED_MS)), end };
}

function listTicks({ start, end }) {
  const minutes = TICK_MINUTES.find((step) => (end - start) / (step * 60e3) <= MAX_TICK_COUNT);
  const stepMs = minutes * 60e3, zoneOffsetMs = new Date(start).getTimezoneOffset() * 60e3;
  const ticks = [];
  for (let at = Math.ceil((start - zoneOffsetMs) / stepMs) * stepMs + zoneOffsetMs; at <= end; at += stepMs) {
    const isMidnight = (at - zoneOffsetMs) % (DAY_MINUTES * 60e3) === 0;
    ticks.push({ at, label: (isMidnight ? formatDate : formatMinute)(new Date(at)) });
  }
  return ticks;
}

function renderMark(item, x, width) {
  const { y, height } = SPAN_KINDS[item.kind];
  if (item.kind === "wake") return svg.circle({ class: item.kind, cx: `${x}%`, cy: y + height / 2, r: 3.5 });
  return svg.rect({ class: item.kind, x: `${x}%`, width: `${Math.max(width, 0.05)}%`, y, height, rx: 1.5 });
}

const renderLegend = () =>
  ul({ class: "legend", "aria-hidden": "true" }, Object.entries(SPAN_KINDS).map(([kind, { label }]) =>
    li(svg.svg({ viewBox: "0 0 20 36" }, renderMark({ kind }, isInstant({ kind }) ? 50 : 0, isInstant({ kind }) ? 0 : 100)), label)));

function renderChart(activity, period, query) {
  const getPercent = (at) => Math.max((100 * (at - period.start)) / (period.end - period.start), 0);
  const ticks = listTicks(period), unknownPercent = getPercent(Date.parse(activity.completeSince));
  const activeNames = new Set(activity.lanes.map((lane) => lane.agent));
  const idleNames = (query.agent ? [query.agent] : state.overview.status.agents.map(({ id }) => id)).filter((name) => !activeNames.has(name));

  function renderSpan(item) {
    const x = getPercent(item.start * 1000), mark = renderMark(item, x, getPercent(item.end * 1000) - x);
    const parts = joinParts(SPAN_KINDS[item.kind].label, formatTime(new Date(item.start * 1000)), formatSpanLength(item), item.text);
    mark.append(svg.title(parts.join("")));
    return mark;
  }

  const renderLane = ({ agent, spans }) =>
    li({ "data-key": agent }, a({ class: "lane", href: buildAddress("timeline", "", { ...query, agent }) },
      div(span({ class: "name" }, renderName(agent)), small(describeLane(spans))),
      svg.svg({ "aria-hidden": "true" },
        unknownPercent > 0 && svg.rect({ class: "unknown-period", width: `${unknownPercent}%`, height: "100%" }),
        ticks.map(({ at }) => svg.line({ x1: `${getPercent(at)}%`, x2: `${getPercent(at)}%`, y2: "100%" })),
        spans.map(renderSpan))));

  const lanes = [...activity.lanes, ...idleNames.slice(0, MAX_IDLE_LANES).map((agent) => ({ agent, spans: [] }))];
  return renderPanel("chart", "",
    div({ class: "lane axis", "aria-hidden": "true" }, div(), svg.svg(
      ticks.filter(({ at }) => getPercent(at) > 3 && getPercent(at) < 97).map(({ at, label }) => svg.text({ x: `${getPercent(at)}%`, y: 22 }, label)))),
    ul({ "data-stack": true, "aria-label": "Agents. Each link opens a table of its turns, waits and failures." }, lanes.map(renderLane)),
    idleNames.length > MAX_IDLE_LANES && renderPlaceholder(`${formatNumber(idleNames.length - MAX_IDLE_LANES)} more agents have no activity.`),
    unknownPercent > 0 && renderPlaceholder(`The shaded time before ${formatTime(new Date(activity.completeSince))} is incomplete:`
      + " it is older than keep_history, or has too many decisions for one chart. Select an agent or a shorter period."));
}

function renderSpanTable(agent, spans) {
  const renderSpanRow = (item) =>
    tr(td(renderTime(item.start * 1000)),
      td(item.eventId ? a({ href: buildAddress("why", item.eventId) }, SPAN_KINDS[item.kind].label) : SPAN_KINDS[item.kind].label),
      td(formatSpanLength(item)), td(renderSentence(capitalizeText(item.text))));
  return spans.length && renderPanel("spans", "",
    table(caption("Turns, waits and failures of ", renderName(agent), ", newest first"),
      thead(tr(["Start", "Kind", "Length", "Detail"].map((title) => th({ scope: "col" }, title)))),
      tbody(spans.slice(-MAX_TABLE_ROWS).reverse().map(renderSpanRow))),
    spans.length > MAX_TABLE_ROWS && div({ class: "footer" }, small(`The latest ${MAX_TABLE_ROWS} of ${formatNumber(spans.length)}`),
      renderLinkButton("Older", buildAddress("timeline", "", { agent, until: new Date(spans.at(-MAX_TABLE_ROWS).start * 1000).toISOString() }))));
}

function renderDecision(entry) {
  const isDecision = entry.key.startsWith("j"); // a row of the journal, and not of the events
  let label = entry.dropped ? `needs no wake: ${entry.dropped}` : `has ${entry.kind === "sent_to_me" ? "mail" : "news"}`;
  if (isDecision) {
    label = (DECISION_LABELS[entry.kind] ?? entry.kind) + (entry.kind === "sent" && entry.events ? ` for ${formatCount(entry.events, "event")}` : "");
  }
  const detail = isDecision ? entry.text : shortenDescription(entry.text, entry.about);
  return renderRow(entry.key, `step ${isDecision ? getSeverity(entry.kind) : "neutral"}`,
    span({ class: "dot" }),
    div(a({ href: entry.about && buildAddress("why", entry.about) }, entry.agent && span({ class: "name" }, renderName(entry.agent)), ` ${label}`),
      small({ class: "clamp" }, joinParts(detail && renderSentence(detail), entry.subject && renderSubject(entry.subject), entry.kind !== "held" && entry.route))),
    renderTime(entry.at));
}

function renderPeriodControls({ start, end }, query) {
  const buildPeriodAddress = (until) => buildAddress("timeline", "", {
    ...query, duration: query.duration ?? Math.ceil((end - start) / 1000), until: until && new Date(until).toISOString(),
  });
  return [
    query.agent && renderLinkButton("All agents", buildAddress("timeline", "", { ...query, agent: "" })),
    renderLinkButton("Earlier", buildPeriodAddress(start)),
    query.until && renderLinkButton("Later", buildPeriodAddress(2 * end - start < Date.parse(state.overview.status.at) && 2 * end - start)),
    nav({ class: "segments", "aria-label": "Period" }, Object.entries(DURATION_LABELS).map(([duration, label]) =>
      a({ href: buildAddress("timeline", "", { agent: query.agent, duration }), "aria-current": duration === (query.duration ?? "") && "true" }, label))),
  ];
}

export const timelineView = {
  rendersOnlyOnLoad: true, // it has thousands of elements
  getDataVersion: () => Math.floor(Date.now() / RELOAD_INTERVAL_MS),

  async load({ query: { duration, until, agent } }) {
    const showsDecisions = !agent && !until;
    const [activity, decisions] = await Promise.all([getJson("activity", { duration, until, agent }), showsDecisions && getJson("timeline")]);
    return { activity, decisions: decisions.entries ?? [] };
  },

  render({ query }, { activity, decisions }) {
    const period = getPeriod(activity, query);
    return [
      renderHeading("Timeline", renderPeriodControls(period, query)),
      renderStack(
        div({ class: "heading", "data-key": "legend" },
          p({ class: "muted" }, renderTime(period.start, false), " to ", renderTime(period.end, false)), renderLegend()),
        renderChart(activity, period, query),
        query.agent && renderSpanTable(query.agent, activity.lanes[0]?.spans ?? []),
        decisions.length && renderPanel("decisions", "Latest events and decisions", renderList(decisions.map(renderDecision)))),
    ];
  },
};
