// Builds and patches DOM nodes. Strings become text nodes, so no text is ever parsed as HTML.

const ANCHOR_TIMEOUT_MS = 30e3;
const ANCHOR_SELECTOR = ":hover, :focus-visible, :has(:focus-visible)";
const EVENT_HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown"];

let lastInputAt = 0;
for (const type of ["pointermove", "pointerdown", "keydown"]) {
  addEventListener(type, () => (lastInputAt = Date.now()), { capture: true });
}

export const getElement = (id) => document.getElementById(id);
export const flattenChildren = (children) => children.flat(Infinity).filter(Boolean);

function createElement(namespace, tag, ...children) {
  const element = document.createElementNS(namespace, tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (EVENT_HANDLERS.includes(name)) element[name] = value;
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of flattenChildren(children)) element.append(child);
  return element;
}

// `html.p({ class: "note" }, "text")` creates an element. The attributes are optional.
const createFactories = (namespace) => new Proxy({}, { get: (_, tag) => createElement.bind(null, namespace, tag) });
export const html = createFactories("http://www.w3.org/1999/xhtml");
export const svg = createFactories("http://www.w3.org/2000/svg");

const getNodeKey = (node, index) => node.nodeName + (node.dataset?.key ?? `#${index}`);

// Update `parent` to `children` in place, which preserves focus, selection and scroll position.
// With `keepsAnchor`, nothing moves under the pointer or the focus: in a `data-stack` element, the
// children up to the one that has either keep their order and height. One that no longer exists
// stays, marked as removed.
export function patchChildren(parent, children, keepsAnchor = false) {
  const oldNodes = [...parent.childNodes];
  const isAnchored = keepsAnchor && "stack" in parent.dataset && Date.now() - lastInputAt < ANCHOR_TIMEOUT_MS;
  const anchorIndex = isAnchored ? oldNodes.findLastIndex((node) => node.matches(ANCHOR_SELECTOR)) : -1;
  const pinnedNodes = oldNodes.slice(0, anchorIndex + 1);
  const pinnedHeights = pinnedNodes.slice(0, -1).map((node) => node.getBoundingClientRect().height);

  const unusedNodes = new Map(oldNodes.map((node, index) => [getNodeKey(node, index), node]));
  const nodes = flattenChildren([children]).map((child, index) => {
    const node = child instanceof Node ? child : new Text(child);
    const existing = unusedNodes.get(getNodeKey(node, index));
    unusedNodes.delete(getNodeKey(node, index));
    return existing ? patchNode(existing, node, keepsAnchor) : node;
  });
  for (const node of unusedNodes.values()) {
    if (pinnedNodes.includes(node) && node.dataset.key) markRemoved(node);
    else node.remove();
  }
  pinnedHeights.forEach((height, index) => {
    Object.assign(pinnedNodes[index].style, { height: `${height}px`, overflow: "hidden" });
  });
  let position = parent.firstChild;
  for (const node of new Set([...pinnedNodes.filter((pinned) => pinned.isConnected), ...nodes])) {
    if (node === position) position = node.nextSibling;
    else parent.insertBefore(node, position);
  }
}

function patchNode(existing, node, keepsAnchor) {
  if (node instanceof Text) {
    if (existing.data !== node.data) existing.data = node.data;
    return existing;
  }
  const { value } = node;
  for (const name of existing.getAttributeNames()) if (!node.hasAttribute(name)) existing.removeAttribute(name);
  for (const attribute of node.attributes) {
    if (existing.getAttribute(attribute.name) !== attribute.value) existing.setAttribute(attribute.name, attribute.value);
  }
  for (const name of EVENT_HANDLERS) if (existing[name] !== node[name]) existing[name] = node[name];
  patchChildren(existing, [...node.childNodes], keepsAnchor);
  if (existing.matches("input, select") && existing !== document.activeElement) existing.value = value;
  return existing;
}

// `disabled` would drop the focus.
function markRemoved(node) {
  node.classList.add("removed");
  for (const button of node.querySelectorAll("button")) {
    button.onclick = null;
    button.setAttribute("aria-disabled", "true");
  }
}
