// The Markdown that models write, built straight into nodes. HTML stays text, and an image becomes a link.
//
// Models also write arithmetic, paths and code outside code blocks. So this is stricter than CommonMark: a character
// is hidden only where it can hardly be anything but markup, and backslashes and indentation are always shown.
import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";

const DEEPEST = 12;
const FENCE = /^([ \t]*)(`{3,}(?=[^`]*$)|~{3,}(?=[^~]*$))(.*)/s;
const INDENTED = /^( {4}| {0,3}\t)/;
const CODE_LINE = /^( {4}|\t|(def|class|import|from|for|if) |[\w.]+( ?= ?\S|\())/;
const HEADING = /^ {0,3}(#{1,6}) +(\S.*)/s;
const RULE = /^ {0,3}-(?: *-){2,} *$/;
const STAR_RULE = /^\* ?\* ?\*$/; // It must stand alone, since models also draw with stars.
const QUOTE = /^ {0,3}>( |$)/;
const ITEM = /^( {0,3})([-*+]|(\d{1,3})[.)]) {1,4}(?=\S)(?![* ]*$)/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// Emphasis starts and ends at the edges of words, so the stars in 2*3*4, x**2 and src/**/*.py are no markup.
// Chinese, Japanese and Korean put no space at those edges.
const EAST_ASIAN = String.raw`\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\uff01-\uff1f`;
const BEFORE = String.raw`(?<![^\s(\["'“‘«—–${EAST_ASIAN}])`;
const AFTER = String.raw`(?![^\s)\]"'”’».,:;!?—–\-${EAST_ASIAN}])`;
// The stars in f(**kw), x**.5 and 2**-1 are at such edges too, but they are Python's.
const CALL = String.raw`[\w)\]]\(`;
const EXPONENT = String.raw`\.\d|-(?:[\d.(]|[A-Za-z](?![A-Za-z]))`;
// Spans are bounded, so that no text takes quadratic time.
const INLINE = new RegExp(
  [
    /(?<![`\\])(?<ticks>`{1,3})(?!`)(?<code>[^]{1,999}?)(?<!`)\k<ticks>(?!`)/.source,
    /\[(?<label>[^[\]]{0,300})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,99}\)){1,999})\)/.source,
    /(?<address>https?:\/\/[^\s<>`]{0,999}[^\s<>`.,;:!?)\]"'*])/.source,
    String.raw`${BEFORE}(?<!${CALL})\*\*(?!\*?[\s/,)]|\*\*)(?<strong>(?:(?!\*\*)[^]){0,999}?[^\s/\\])\*\*(?!${EXPONENT})${AFTER}`,
    String.raw`${BEFORE}~~(?![\s~/])(?<del>[^]{0,999}?[^\s~])~~${AFTER}`,
    String.raw`${BEFORE}(?<mark>[*_])(?=[\p{L}"“])(?<em>[^*_\n]{0,999}?[^\s*_\\])\k<mark>${AFTER}`,
  ].join("|"),
  "gu",
);

const link = (href, text) => element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);

function span({ code, label, target, address, strong, del, mark, em }, depth) {
  if (code) return [element("code", {}, code)];
  if (target) return [link(target, label.trim() ? label : target)];
  if (address) return [link(address, address)];
  if (!em) return [element(strong ? "strong" : "del", {}, inline(strong ?? del, depth + 1))];
  // Nothing tells *this* emphasis from a shell pattern, or _this_ from a name, so the marks stay, faintly.
  const faint = () => element("span", { className: "mark" }, mark);
  return [faint(), element("em", {}, inline(em, depth + 1)), faint()];
}

function inline(text, depth = 0) {
  const nodes = new DocumentFragment();
  let done = 0;
  for (const match of depth < DEEPEST ? text.matchAll(INLINE) : []) {
    nodes.append(text.slice(done, match.index), ...span(match.groups, depth));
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

function codeBlock(lines, caption = "") {
  const code = lines.join("\n");
  const bar = element("div", { className: "bar" }, element("span", {}, caption), copyButton("Copy code", () => code));
  return element("div", { className: "code" }, bar, element("pre", { tabIndex: 0 }, element("code", {}, code)));
}

function fencedCode(lines) {
  const [, indent, fence, caption] = lines.shift().match(FENCE);
  const closing = new RegExp(`^[ \\t]{0,${indent.length + 3}}${fence}+\\s*$`);
  const body = takeWhile(lines, (line) => !closing.test(line));
  lines.shift();
  const margin = body.every((line) => !line.trim() || line.startsWith(indent)) ? indent.length : 0;
  return codeBlock(body.map((line) => line.slice(margin)), caption.trim());
}

function indentedCode(lines) {
  const body = takeWhile(lines, (line) => !line.trim() || (INDENTED.test(line) && !FENCE.test(line)));
  return codeBlock(body.slice(0, body.findLastIndex((line) => line.trim()) + 1));
}

// Each item shows the number or the sign that was written, since "+ 5" may be a line of a sum.
function list(lines, depth) {
  const [, indent, , number] = lines[0].match(ITEM);
  const made = element(number ? "ol" : "ul", { dir: "auto" });
  for (let item; (item = lines[0]?.match(ITEM)) && !item[3] === !number && !RULE.test(lines[0]); ) {
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || line.startsWith("\t") || indentOf(line) > indent.length);
    const body = rest.map((line) => (line.startsWith("\t") ? line.slice(1) : dedent(line, item[0].length)));
    const entry = element("li", {}, blocks([first, ...body], depth + 1));
    entry.style.listStyleType = `"${item[2] === "*" && !/^[\d(]/.test(first) ? "•" : item[2]}  "`;
    made.append(entry);
  }
  return made;
}

// A bar within code, or after a backslash, does not end a cell.
function cellsOf(line) {
  const cells = [""];
  for (const [piece] of line.trim().matchAll(/`[^`]{1,999}`|\\\||[^]/g)) {
    if (piece === "|") cells.push("");
    else cells[cells.length - 1] += piece;
  }
  return cells.slice(cells[0] ? 0 : 1, cells.at(-1) ? undefined : -1).map((cell) => cell.trim());
}

const opensTable = (line, next = "") => line.includes("|") && TABLE_RULE.test(next) && cellsOf(line).length === cellsOf(next).length;

// A line with too many cells has bars that are text, so it ends the table.
function table(lines) {
  const [head, rule] = lines.splice(0, 2).map(cellsOf);
  const alignments = rule.map((cell) => (cell.endsWith(":") ? (cell.startsWith(":") ? "center" : "right") : ""));
  const row = (cells, tag) => {
    const made = element("tr");
    cells.forEach((cell, index) => made.append(element(tag, { className: alignments[index] }, inline(cell))));
    return made;
  };
  const made = element("table", {}, row(head, "th"));
  const body = takeWhile(lines, (line) => line.includes("|") && cellsOf(line).length <= head.length);
  for (const line of body) made.append(row(cellsOf(line), "td"));
  return element("div", { className: "table", tabIndex: 0 }, made);
}

function block(lines, depth) {
  const line = lines[0];
  if (depth >= DEEPEST) return element("p", {}, lines.splice(0).join("\n"));
  if (FENCE.test(line)) return fencedCode(lines);
  if (INDENTED.test(line)) return indentedCode(lines);
  if (RULE.test(line) || (STAR_RULE.test(line) && !lines[1]?.trim())) return lines.shift(), element("hr");
  if (ITEM.test(line)) return list(lines, depth);
  if (opensTable(line, lines[1])) return table(lines);
  if (HEADING.test(line)) {
    const [, level, text] = lines.shift().match(HEADING);
    // Directly above a line that looks like code, this is a comment.
    if (level === "#" && CODE_LINE.test(lines[0] ?? "")) return element("p", {}, line);
    return element(`h${Math.min(level.length + 2, 6)}`, { dir: "auto" }, inline(text));
  }
  if (QUOTE.test(line)) {
    const quoted = takeWhile(lines, (text) => QUOTE.test(text)).map((text) => text.replace(QUOTE, ""));
    return element("blockquote", {}, blocks(quoted, depth + 1));
  }
  const interrupts = (text, index) =>
    !text.trim() || [FENCE, INDENTED, RULE, ITEM, HEADING, QUOTE].some((start) => start.test(text)) || opensTable(text, lines[index + 1]);
  return element("p", { dir: "auto" }, inline(takeWhile(lines, (text, index) => !index || !interrupts(text, index)).join("\n")));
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
