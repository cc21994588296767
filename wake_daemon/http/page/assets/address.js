// A view's address is the URL's fragment, `#/VIEW/ID?QUERY`, so it survives a reload.

import { appendQuery } from "./api.js";

export function buildAddress(view, id, query) {
  const encodedId = encodeURIComponent(id ?? "").replaceAll("%40", "@").replaceAll("%3A", ":");
  return appendQuery(`#/${view}${id ? `/${encodedId}` : ""}`, query);
}

export function parseAddress() {
  const [path, query] = location.hash.slice(2).split(/\?(.*)/s);
  const [view, encodedId = ""] = path.split(/\/(.*)/s);
  // Unlike decodeURIComponent, URLSearchParams accepts a malformed escape.
  const id = new URLSearchParams(`id=${encodedId}`).get("id");
  return { view, id, query: Object.fromEntries(new URLSearchParams(query)) };
}
