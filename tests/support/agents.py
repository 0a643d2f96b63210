"""The real Codex and Claude Code, run against a server on loopback with none of the user's own settings."""

import base64
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
_PROVIDER = """
model = "local"
model_provider = "hotloop"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
features.apps = false
{settings}
[model_providers.hotloop]
name = "hotloop"
base_url = "{url}/v1"
wire_api = "responses"
{provider}
"""


def run_agent(agent, url, folder, prompt, *flags, resume=False, settings="", provider="", seconds=120, **variables):
    """Runs one turn in `folder/work`. `settings` and `provider` are lines for Codex's config."""
    if not (program := os.environ.get(f"{agent.upper()}_PROGRAM") or shutil.which(agent)):
        pytest.skip(f"{agent} is not installed")
    (home := folder / "home").mkdir(exist_ok=True)
    (work := folder / "work").mkdir(exist_ok=True)
    variables |= {"PATH": os.environ["PATH"], "HOME": str(home)}
    if agent == "codex":
        (home / "config.toml").write_text(_PROVIDER.format(url=url, settings=settings, provider=provider))
        variables["CODEX_HOME"] = str(home)
        command = ["exec", "--skip-git-repo-check", *flags, *(["resume", "--last"] if resume else []), prompt]
    else:
        variables |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "any"}
        variables["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        command = ["--print", prompt, *(["--continue"] if resume else []), *flags]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": seconds}
    return subprocess.run([program, *command], cwd=work, env=variables, **options)


def _responses_events(number, text, calls):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": f"Step {number}."}]}
    made = [
        {"type": "function_call", "call_id": f"call_{number}_{n}", "name": name, "arguments": json.dumps(arguments)}
        for n, (name, arguments) in enumerate(calls)
    ]
    yield {"type": "response.created", "response": {"id": f"resp_{number}"}}
    yield from ({"type": "response.output_item.done", "item": item} for item in [thought, said, *made])
    yield {"type": "response.completed", "response": {"id": f"resp_{number}"}}


def _messages_events(number, text, calls):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "local", "content": []}
    thought = {"type": "thinking", "thinking": "", "signature": ""}
    signed = {"type": "signature_delta", "signature": "unsigned"}
    blocks = [(thought, [{"type": "thinking_delta", "thinking": f"Step {number}."}, signed])]
    blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": text}]))
    for n, (name, arguments) in enumerate(calls):
        use = {"type": "tool_use", "id": f"toolu_{number}_{n}", "name": name, "input": {}}
        blocks.append((use, [{"type": "input_json_delta", "partial_json": json.dumps(arguments)}]))
    yield {"type": "message_start", "message": message | {"usage": usage}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if calls else "end_turn"}, "usage": usage}
    yield {"type": "message_stop"}


def recorded_requests(agent, folder):
    """Returns the bodies that an agent posts over two turns, with parallel calls, a failed one and a picture."""
    (work := folder / "work").mkdir(exist_ok=True)
    (work / "notes.txt").write_text("The shed's key is under the third flowerpot.\n")
    (work / "dot.png").write_bytes(base64.b64decode(PIXEL))
    if agent == "codex":
        reads = [("exec_command", {"cmd": f"cat {name}"}) for name in ("notes.txt", "missing.txt")]
        look, events, flags = ("view_image", {"path": str(work / "dot.png")}), _responses_events, ()
    else:
        *reads, look = [("Read", {"file_path": str(work / name)}) for name in ("notes.txt", "missing.txt", "dot.png")]
        events, flags = _messages_events, ("--allowedTools", "Read")
    script = [("I will read both files.", reads), ("Now the picture.", [look]), ("It is under a flowerpot.", [])]
    script += [("I will look again.", reads[:1]), ("It is the third one.", [])]
    bodies = []

    class Scripted(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not (body.get("tools") and body.get("stream")):  # The agent does its own chores without tools.
                return self.send_error(404)
            bodies.append(body)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events(len(bodies), *script[len(bodies) - 1]):
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for turn, prompt in enumerate(["Where is the key of the shed?", "Which flowerpot?"]):
                done = run_agent(agent, f"http://127.0.0.1:{server.server_port}", folder, prompt, *flags, resume=turn)
                assert done.returncode == 0, done.stdout + done.stderr
        finally:
            server.shutdown()
    assert len(bodies) == len(script)
    return bodies
