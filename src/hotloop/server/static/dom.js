// Small helpers for building and updating the page.

// Strings among the children become text nodes. The page never parses markup, and its policy forbids that too.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const byId = (id) => document.getElementById(id);

export const button = (label, onclick, properties = {}) => element("button", { type: "button", onclick, ...properties }, label);

// Assigning a property its own value is not harmless: it clears a selection, or moves the caret.
export function update(node, properties) {
  for (const [name, value] of Object.entries(properties)) if (node[name] !== value) node[name] = value;
}

// Nodes that are already in place are not moved, so they keep the focus.
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const node of [...parent.children]) if (!wanted.has(node)) node.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

// A touch keyboard has no Shift+Enter, so there Enter adds a line. Safari reports the Enter that ends an input
// method's composition only by the key code 229.
export function isSubmitKey(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return false;
  return event.ctrlKey || event.metaKey || !isTouchScreen();
}
