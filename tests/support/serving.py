"""A real `hotloop serve` process on loopback, and plain HTTP for talking to it."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
CHATML = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def user(text):
    return [{"role": "user", "content": text}]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def events(self):
        lines = self.data.decode().splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


class Server:
    def __init__(self, model, *flags, wait=True, python=sys.executable, **options):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [python, "-m", "hotloop", "serve", str(model), "--port=0", *map(str, flags)]
        self.process = subprocess.Popen(command, stderr=self._log, **options)
        if wait:
            self.wait()

    def wait(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"serving .* at (https?://127\.0\.0\.1:(\d+))", self.log)

        found = eventually(address, 300)
        self.url, self.port = found[1], int(found[2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
        with self._log:
            assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def children(self):
        """By process id, their command lines."""
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return {
            int(pid): Path(f"/proc/{pid}/cmdline").read_text() for path in lists for pid in path.read_text().split()
        }

    @property
    def engine_pid(self):
        return next(pid for pid, command in self.children().items() if "engine.core_proc" in command)

    def open(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def send(self, *arguments, **options):
        with closing(self.open(*arguments, **options)) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def ask(self, path, **body):
        reply = self.send(path, {"temperature": 0} | body)
        assert reply.status == 200, reply.data
        return reply.events if body.get("stream") else reply.json

    def metric(self, name, headers=None, **labels):
        families = text_string_to_metric_families(self.send("/metrics", headers=headers).data.decode())
        samples = [s for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()]
        assert samples, name
        return sum(sample.value for sample in samples)

    def wait_until_idle(self):
        """And until no block is held."""
        names = "vllm:num_requests_running", "vllm:num_requests_waiting"
        eventually(lambda: not any(map(self.metric, names)) and not self.metric("hotloop:kv_blocks", state="held"))
