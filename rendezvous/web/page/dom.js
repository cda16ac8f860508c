// Views describe elements, and `patch` changes the document to match. A node that stays is never replaced, so it keeps
// its focus, selection, scroll position and a click in progress. Strings become text nodes, never markup.

// Among the attributes, `key` tells an element from its siblings, `on...` is a handler, and `draw` is called with the
// node after each patch. Children may be nested lists, and null or false for nothing.
export const element = (tag, attributes, ...children) => ({ tag, attributes, children });

const keys = new WeakMap();
const lastAttributes = new WeakMap();

export function patch(parent, children) {
  const wanted = new Map(withKeys(children, ""));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    if (wanted.has(keys.get(node))) kept.set(keys.get(node), node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? (child.tag ? create(child.tag) : new Text());
    keys.set(node, key);
    // Moving a node drops its focus and selection, so the others move around one that has either.
    if (node === next || (kept.has(key) && isInUse(node) && follows(node, next))) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (child.tag) patchElement(node, child);
    else patchText(node, String(child));
  }
}

const SVG_TAGS = ["svg", "g", "line", "polyline", "text", "title", "circle"];
const create = (tag) => (SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag));

// A child with no key is known by its place. Empty places count, so one that comes or goes does not shift the rest.
function withKeys(child, place) {
  if (Array.isArray(child)) return child.flatMap((each, index) => withKeys(each, `${place}.${index}`));
  if (child === null || child === undefined || child === false || child === "") return [];
  return [[`${child.tag}:${child.attributes?.key ?? place}`, child]];
}

function follows(node, other) {
  return other?.compareDocumentPosition(node) === Node.DOCUMENT_POSITION_FOLLOWING;
}

function isInUse(node) {
  return node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
}

function patchElement(node, { attributes: { key, draw, ...attributes }, children }) {
  const last = lastAttributes.get(node) ?? {};
  lastAttributes.set(node, attributes);
  patch(node, children);
  for (const name of Object.keys({ ...last, ...attributes })) {
    const value = attributes[name] ?? false;
    if (name.startsWith("on")) node[name] = value || null;
    else if (name === "value") setValue(node, value);
    else if (value === false) node.removeAttribute(name);
    else if (value !== last[name]) node.setAttribute(name, value);
  }
  draw?.(node);
}

// Writing even the same value would disturb the caret, or a character being composed.
function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

// Only the part that differs is rewritten, since a selection within that part is lost.
function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  const shorter = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < shorter && old[head] === text[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}
