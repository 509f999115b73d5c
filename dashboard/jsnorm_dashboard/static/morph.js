// Update a node to match `source`, changing only what differs. This preserves focus, input values,
// open menus, scroll positions, and the content of any element marked data-keep.
export function morphNode(target, source) {
  if (target.nodeType !== Node.ELEMENT_NODE) {
    if (target.nodeValue !== source.nodeValue) target.nodeValue = source.nodeValue;
    return;
  }
  if (source.hasAttribute("data-keep") || target.tagName === "NOSCRIPT") return;
  copyAttributes(target, source);

  const expectedIds = new Set([...source.children].map((child) => child.id));
  for (const child of [...target.children]) if (child.id && !expectedIds.has(child.id)) child.remove();

  let cursor = target.firstChild;
  for (const child of [...source.childNodes]) {
    const match = findMatchingNode(child, cursor);
    if (!match) {
      target.insertBefore(child, cursor);
      continue;
    }
    while (cursor !== match) cursor = removeAndAdvance(cursor);
    morphNode(match, child);
    cursor = match.nextSibling;
  }
  while (cursor) cursor = removeAndAdvance(cursor);
}

// An element with an id may be any later sibling; any other node must be at `cursor`.
function findMatchingNode(child, cursor) {
  while (child.id && cursor && cursor.id !== child.id) cursor = cursor.nextSibling;
  return cursor?.nodeName === child.nodeName && cursor.id === child.id ? cursor : null;
}

function removeAndAdvance(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function copyAttributes(target, source) {
  for (const name of new Set([...target.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (value === target.getAttribute(name)) continue;
    if (value !== null) target.setAttribute(name, value);
    else if (name !== "open" && name !== "disabled") target.removeAttribute(name);
  }
}
