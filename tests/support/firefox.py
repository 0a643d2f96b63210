"""Drives a stock Firefox through WebDriver BiDi. Playwright sends it commands that the ESR release lacks."""

import json
import re
import subprocess
from contextlib import contextmanager, suppress
from itertools import count

from websockets.sync.client import connect

from support.serving import eventually

ENTER, ESCAPE, SHIFT, CONTROL = "\ue007", "\ue00c", "\ue008", "\ue009"
# Without a display, Firefox would tell pages that it has no mouse.
PREFERENCES = 'user_pref("ui.primaryPointerCapabilities", 6);\n'


@contextmanager
def running_firefox(program, profile):
    (profile / "user.js").write_text(PREFERENCES)
    log = profile / "log"
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            address = eventually(lambda: re.search(r"(ws://127\.0\.0\.1:\d+)\n", log.read_text()), 120)[1]
            with connect(f"{address}/session", proxy=None, max_size=None, ping_interval=None) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


class Firefox:
    def __init__(self, socket):
        self._socket, self._numbers = socket, count()
        self.errors = []  # These are the exceptions that pages did not catch.
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])

    def send(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(120))).get("id") != number:
            if reply["params"]["type"] == "javascript" and reply["params"]["level"] == "error":
                self.errors.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]


class Window:
    """A window of the given container, which has storage of its own. It is used by real clicks and keys."""

    def __init__(self, firefox, container, url):
        self._firefox = firefox
        self._context = firefox.send("browsingContext.create", type="window", userContext=container)["context"]
        self._send("browsingContext.setViewport", viewport={"width": 1280, "height": 720})
        self._send("browsingContext.navigate", url=url, wait="complete")

    def _send(self, method, **params):
        return self._firefox.send(method, context=self._context, **params)

    def reload(self):
        self._send("browsingContext.reload", wait="complete")

    def evaluate(self, function, argument=None):
        expression = f"(async () => JSON.stringify(await ({function})({json.dumps(argument)}) ?? null))()"
        target = {"context": self._context}
        reply = self._firefox.send("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def texts(self, selector):
        """The text, or the value, of each visible element that matches."""
        visible = "[...document.querySelectorAll(selector)].filter((node) => node.checkVisibility())"
        return self.evaluate(f"(selector) => {visible}.map((node) => node.value ?? node.textContent)", selector)

    def wait_for(self, selector, texts):
        with suppress(AssertionError):
            eventually(lambda: self.texts(selector) == texts)
        assert self.texts(selector) == texts, self.texts(selector)

    def wait_for_part(self, selector, part):
        eventually(lambda: any(part in text for text in self.texts(selector)))

    def click(self, selector, times=1):
        eventually(lambda: self.texts(selector))
        box = self.evaluate("(selector) => document.querySelector(selector).getBoundingClientRect()", selector)
        move = {"type": "pointerMove", "x": box["x"] + box["width"] // 2, "y": box["y"] + box["height"] // 2}
        clicks = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")] * times
        self._send("input.performActions", actions=[{"type": "pointer", "id": "mouse", "actions": [move, *clicks]}])
        self._send("input.releaseActions")

    def type(self, text, holding=""):
        keys = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        held = [{"type": "keyDown", "value": key} for key in holding]
        self._send("input.performActions", actions=[{"type": "key", "id": "keyboard", "actions": held + keys}])
        self._send("input.releaseActions")
