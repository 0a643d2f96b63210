// Calls the server. Paths are relative, so that the page works behind a proxy's prefix.
import { byId } from "./dom.js";

let asking = null;

function askForKey() {
  asking ??= new Promise((resolve) => {
    const dialog = byId("unlock");
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("hotloop-key", byId("key").value);
      dialog.close();
    };
    dialog.onclose = () => {
      asking = null;
      resolve();
    };
    byId("key").value = "";
    dialog.showModal();
  });
  return asking;
}

export async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("hotloop-key");
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    const error = (await response.json().catch(() => null))?.error;
    if (error?.code !== "invalid_api_key") throw new Error(error?.message ?? `The server answered ${response.status}.`);
    if (key === sessionStorage.getItem("hotloop-key")) await askForKey();
  }
}

export async function* chatChunks(body, signal) {
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
