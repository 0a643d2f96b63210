// Buttons that copy text.
import { button, element } from "./dom.js";

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers withhold that API from a page that comes from another machine over plain HTTP.
  const [focused, holder] = [document.activeElement, element("textarea", { className: "unseen", readOnly: true, value: text })];
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused.focus({ preventScroll: true });
  if (!copied) throw new Error("The browser refused to copy.");
}

// The style sheet draws the button's caption, so that it is no part of the text that a reader selects around it.
export function copyButton(label, getText) {
  const made = button("", null, { className: "quiet copy", ariaLabel: label });
  made.onclick = async () => {
    made.dataset.outcome = await copy(getText()).then(
      () => "Copied",
      () => "Blocked: select the text to copy it",
    );
    setTimeout(() => delete made.dataset.outcome, 2500);
  };
  return made;
}
