// The end of the previous visit. Only input extends a visit, so a page left open overnight does not.

import { getNow } from "./components.js";

const VISIT_GAP_MS = 30 * 60e3; // input after this long starts a new visit

// Return the end of the previous visit as an ISO time, or undefined before the second visit.
export function getLastVisitEnd() {
  const hasVisitEnded = getNow() - Date.parse(localStorage.lastInputAt) >= VISIT_GAP_MS;
  return hasVisitEnded ? localStorage.lastInputAt : localStorage.lastVisitEnd;
}

export function recordVisit() {
  const lastVisitEnd = getLastVisitEnd();
  if (lastVisitEnd) localStorage.lastVisitEnd = lastVisitEnd;
  localStorage.lastInputAt = new Date(getNow()).toISOString();
}
