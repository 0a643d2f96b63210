// The notices between the conversation and the message box.
import { button, byId, element, setChildren } from "./dom.js";

let shown = new Map();

function noticeOf({ text, actions = {}, calm = false }) {
  const buttons = Object.entries(actions).map(([label, action]) => button(label, action));
  const properties = { className: calm ? "notice" : "notice error", role: calm ? "status" : "alert" };
  return element("div", properties, element("p", {}, text), ...buttons);
}

// Each notice is { text, actions, calm }, where `actions` maps the labels of buttons to what they do.
// One that is already shown stays as it is, so that a screen reader says it only once.
export function showNotices(notices) {
  const keyOf = ({ text, actions = {} }) => [text, ...Object.keys(actions)].join("\n");
  shown = new Map(notices.map((notice) => [keyOf(notice), shown.get(keyOf(notice)) ?? noticeOf(notice)]));
  setChildren(byId("notices"), [...shown.values()]);
}
