// The conversation.
import { chatChunks, request } from "./api.js";
import { byId, element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { watchServer } from "./plots.js";

const [turns, prompt, scroller, settings] = ["turns", "prompt", "scroller", "settings"].map(byId);
let messages = [];
let answering = null; // aborts the answer under way

class AnswerView {
  constructor() {
    this.thoughts = element("div");
    this.reasoning = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.thoughts);
    this.text = element("div", { className: "text" });
    this.error = element("p", { className: "error", hidden: true });
    this.figures = element("p", { className: "figures" }, "Reading the prompt…");
    turns.append(element("article", { className: "assistant" }, this.reasoning, this.text, this.error, this.figures));
  }

  show(message, figures) {
    const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
    this.reasoning.hidden = !message.reasoning;
    renderMarkdown(message.reasoning, this.thoughts);
    renderMarkdown(message.content, this.text);
    this.figures.textContent = figures.filter(Boolean).join(" · ");
    if (following) scroller.scrollTop = scroller.scrollHeight;
  }
}

function requestBody() {
  const { system, ...numbers } = Object.fromEntries(new FormData(settings));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  const said = messages.filter((message) => message.content);
  return {
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    messages: [...(system ? [{ role: "system", content: system }] : []), ...said],
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
}

function figuresOf({ usage, start, first, latest }) {
  if (!usage) return [];
  const count = usage.completion_tokens;
  return [
    count > 1 && latest > first && `${((count - 1) / (latest - first)).toFixed(1)} tokens/s`,
    `${count} tokens`,
    `first after ${(first - start).toFixed(2)} s`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
  ];
}

async function answer() {
  const seconds = () => performance.now() / 1000;
  const [body, view, run] = [requestBody(), new AnswerView(), { start: seconds() }];
  const message = { role: "assistant", content: "", reasoning: "" };
  const own = (answering = new AbortController());
  let [ending, frame] = ["", 0];
  messages.push(message);
  showControls();
  scroller.scrollTop = scroller.scrollHeight;
  try {
    for await (const { choices: [choice], usage } of chatChunks(body, own.signal)) {
      Object.assign(run, { usage, latest: seconds(), first: run.first ?? seconds() });
      message.content += choice.delta.content ?? "";
      message.reasoning += choice.delta.reasoning ?? "";
      if (choice.finish_reason === "length") ending = "cut off at the token limit";
      frame ||= requestAnimationFrame(() => ((frame = 0), view.show(message, figuresOf(run))));
    }
  } catch (error) {
    if (own.signal.aborted) ending = "stopped";
    else Object.assign(view.error, { hidden: false, textContent: error.message });
  }
  cancelAnimationFrame(frame);
  view.show(message, [...figuresOf(run), ending]);
  byId("announcer").textContent = view.error.textContent || view.text.textContent;
  if (answering === own) answering = null;
  showControls();
}

function showControls() {
  byId("send").textContent = answering ? "Stop" : "Send";
  byId("regenerate").hidden = Boolean(answering) || !messages.length;
  byId("welcome").hidden = messages.length > 0;
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function send() {
  if (answering || !prompt.value.trim()) return;
  messages.push({ role: "user", content: prompt.value });
  turns.append(element("article", { className: "user" }, prompt.value));
  prompt.value = "";
  fitPrompt();
  answer();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (answering) answering.abort();
  else send();
};
prompt.oninput = fitPrompt;
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") answering?.abort();
};
byId("regenerate").onclick = () => {
  messages.pop();
  turns.lastElementChild.remove();
  answer();
  byId("send").focus();
};
byId("clear").onclick = () => {
  answering?.abort();
  [messages, answering] = [[], null];
  turns.replaceChildren();
  showControls();
  prompt.focus();
};
byId("toggle").onclick = ({ target }) => target.setAttribute("aria-expanded", document.body.classList.toggle("panel"));
settings.onsubmit = (event) => event.preventDefault();

watchServer();
const { data } = await (await request("v1/models")).json();
byId("model").textContent = data[0].id;
