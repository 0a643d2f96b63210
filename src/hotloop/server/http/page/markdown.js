// The Markdown that models write, built straight into nodes. HTML stays text, and an image becomes a link.
import { element } from "./dom.js";

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Spans are bounded, so that no text takes quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`][^]{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,999})\)/,
    /(?<address>https?:\/\/[^\s<>]{0,999}[^\s<>.,;:!?)"'*])/,
    /\*\*(?=\S)(?<strong>[^]{0,999}?\S)\*\*(?!\*)/,
    /~~(?=\S)(?<del>[^]{0,999}?\S)~~/,
    /\*(?=[^\s*])(?<em>[^*]{0,999}?[^\s*])\*/,
    /\b_(?=[^\s_])(?<i>[^_]{0,999}?[^\s_])_\b/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

function link(href, children) {
  const safe = /^(https?:\/\/|mailto:)/i.test(href);
  return safe ? element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children) : null;
}

function span(match, depth) {
  const { escaped, code, label, target, address, ...styled } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (target) return link(target, [label || target]) ?? match[0];
  if (address) return link(address, [address]);
  const tag = Object.keys(styled).find((name) => styled[name]);
  return element(tag, {}, inline(styled[tag], depth + 1));
}

function inline(text, depth = 0) {
  const nodes = new DocumentFragment();
  let done = 0;
  for (const match of depth < DEEPEST ? text.matchAll(INLINE) : []) {
    nodes.append(text.slice(done, match.index), span(match, depth));
    done = match.index + match[0].length;
  }
  nodes.append(text.slice(done));
  return nodes;
}

function takeWhile(lines, test) {
  const end = lines.findIndex((line, index) => !test(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const opensTable = (line, next) => line.includes("|") && TABLE_RULE.test(next ?? "");

function codeBlock(lines) {
  const [, indent, fence] = lines.shift().match(FENCE);
  const body = takeWhile(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  return element("pre", { tabIndex: 0 }, element("code", {}, body.map((line) => dedent(line, indent.length)).join("\n")));
}

function list(lines, depth) {
  const [, indent, number] = lines[0].match(ITEM);
  const made = number ? element("ol", { start: Number(number) }) : element("ul");
  for (let item; (item = lines[0]?.match(ITEM)) && !item[2] === !number; ) {
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    made.append(element("li", {}, blocks([first, ...rest.map((line) => dedent(line, item[0].length))], depth + 1)));
  }
  return made;
}

function table(lines) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/, 100);
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, inline(cell.trim()))));
  };
  const made = element("table", {}, row(lines.splice(0, 2)[0], "th"));
  for (const line of takeWhile(lines, (text) => text.includes("|"))) made.append(row(line, "td"));
  return element("div", { className: "table", tabIndex: 0 }, made);
}

function block(lines, depth) {
  const line = lines[0];
  if (depth >= DEEPEST) return element("p", {}, lines.splice(0).join("\n"));
  if (FENCE.test(line)) return codeBlock(lines);
  if (RULE.test(line)) return lines.shift(), element("hr");
  if (ITEM.test(line)) return list(lines, depth);
  if (opensTable(line, lines[1])) return table(lines);
  if (HEADING.test(line)) {
    const [, level, text] = lines.shift().match(HEADING);
    return element(`h${Math.min(level.length + 2, 6)}`, {}, inline(text));
  }
  if (QUOTE.test(line)) {
    const quoted = takeWhile(lines, (text) => QUOTE.test(text)).map((text) => text.replace(QUOTE, ""));
    return element("blockquote", {}, blocks(quoted, depth + 1));
  }
  const interrupts = (text, index) =>
    !text.trim() || [FENCE, RULE, ITEM, HEADING, QUOTE].some((start) => start.test(text)) || opensTable(text, lines[index + 1]);
  return element("p", {}, inline(takeWhile(lines, (text, index) => !index || !interrupts(text, index)).join("\n")));
}

function blocks(lines, depth) {
  const nodes = new DocumentFragment();
  while (takeWhile(lines, (line) => !line.trim()), lines.length) nodes.append(block(lines, depth));
  return nodes;
}

// Blocks that have not changed stay, and with them the reader's selection and focus.
export function renderMarkdown(text, container) {
  const fresh = [...blocks(text.split(/\r\n|[\r\n]/), 0).children];
  const old = [...container.children];
  fresh.forEach((node, index) => {
    if (!old[index]) container.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(fresh.length)) node.remove();
}
