// The list of stored chats.
import { runOf } from "./answers.js";
import { Chat } from "./chat.js";
import { button, byId, element, setChildren, update } from "./dom.js";

const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
let rows = new Map();

function rowOf(chat, onDelete) {
  const [title, note] = [element("span", { dir: "auto" }), element("small")];
  const link = element("a", { href: `#${chat.id}` }, title, note);
  const remove = button("×", () => onDelete(chat), { className: "quiet", title: "Delete chat" });
  return { title, note, link, remove, node: element("li", {}, link, remove) };
}

export function showChats(current, onDelete) {
  const chats = Chat.all().map((chat) => ({ chat, updated: chat.updated }));
  chats.sort((a, b) => b.updated - a.updated);
  rows = new Map(chats.map(({ chat }) => [chat.id, rows.get(chat.id) ?? rowOf(chat, onDelete)]));
  for (const { chat, updated } of chats) {
    const [row, title] = [rows.get(chat.id), chat.title];
    update(row.title, { textContent: title });
    update(row.note, { textContent: runOf(chat) ? "Answering…" : `${chat.draft ? "Draft · " : ""}${dates.format(updated)}` });
    update(row.link, { ariaCurrent: chat.id === current.id ? "page" : null });
    update(row.remove, { ariaLabel: `Delete chat: ${title}` });
  }
  setChildren(byId("chat-list"), [...rows.values()].map(({ node }) => node));
  byId("no-chats").hidden = chats.length > 0;
}
