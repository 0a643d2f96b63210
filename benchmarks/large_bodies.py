"""How long the largest bodies take to be read, and how long that keeps the server's event loop waiting for the GIL.

Both are CPU times, so a busy machine hardly changes them. Run it as `python benchmarks/large_bodies.py MODEL`.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from hotloop.config import EngineOptions, RequestLimits
from hotloop.core.errors import HotloopError
from hotloop.engine.engine import Engine
from hotloop.frontend.frontend import Frontend
from hotloop.server.body import Bodies
from hotloop.server.model import ServedModel
from hotloop.server.protocols.chat import ChatProtocol
from hotloop.server.protocols.completions import CompletionsProtocol
from hotloop.server.protocols.responses import ResponsesProtocol
from hotloop.server.protocols.tokens import answer

Route = Callable[[ServedModel, object], object]
SIZE = 30 << 20


def cases() -> Iterator[tuple[str, Route, object]]:
    def user(content: object) -> list[object]:
        return [{"role": "user", "content": content}]

    def called(arguments: str) -> object:
        return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}

    def branches(count: int) -> object:
        return {
            "oneOf": [{"type": "object", "properties": {"k": {"const": n}}, "required": ["k"]} for n in range(count)]
        }

    chat = {"messages": user("Hi")}
    for count in 300_000, 491_520, 1_000_000, 2_400_000:
        yield f"logit_bias of {count}", ChatProtocol, chat | {"logit_bias": dict.fromkeys(range(count), 1)}
    yield "stop_token_ids", ChatProtocol, chat | {"stop_token_ids": [*range(1 << 20)]}
    yield "stop", ChatProtocol, chat | {"stop": ["ab"] * 499_000}
    yield "choices", ChatProtocol, chat | {"guided_choice": [str(n) for n in range(25_000)]}
    yield "messages", ChatProtocol, {"messages": user("a") * 32_768}
    yield "calls", ChatProtocol, {"messages": [called("{}"), {"role": "tool", "content": "a"}] * 16_384}
    yield "arguments", ChatProtocol, {"messages": [called(json.dumps({"a": [[]] * 520_000}))]}
    yield "content parts", ChatProtocol, {"messages": user([{"text": "a"}] * 240_000)}
    yield "tools", ChatProtocol, chat | {"tools": [{"function": {"name": f"f{n}"}} for n in range(4096)]}
    tools = [{"type": "function", "name": f"f{n}"} for n in range(150_000)]
    yield (
        "a namespace",
        ResponsesProtocol,
        {"input": "Hi", "tools": [{"type": "namespace", "name": "n", "tools": tools}]},
    )
    yield "oneOf", ChatProtocol, chat | {"guided_json": branches(3000)}
    yield "a schema as text", ChatProtocol, chat | {"guided_json": json.dumps({"enum": [0] * 1_300_000})}
    yield "token ids", CompletionsProtocol, {"prompt": [5] * (SIZE // 2)}
    yield "prompts of ids", CompletionsProtocol, {"prompt": [[5] * 7000] * 2048}
    yield "prompts of text", CompletionsProtocol, {"prompt": ["a b " * 500] * 2048}
    yield "a long text", partial(answer, "/tokenize"), {"prompt": "a b " * (1 << 20)}
    yield "/detokenize", partial(answer, "/detokenize"), {"tokens": [5] * (1 << 20)}
    yield "half emoji", ChatProtocol, {"messages": user("\ud83e" * (SIZE // 6))}
    yield "whole emoji", ChatProtocol, {"messages": user("🦔" * (SIZE // 12))}
    yield "huge integers", ChatProtocol, chat | {"unknown": [10**399] * (SIZE // 401)}
    yield "floats", ChatProtocol, chat | {"unknown": [0.5] * (SIZE // 4)}
    yield "empty lists", ChatProtocol, chat | {"unknown": [[]] * 520_000}
    yield "an array", ChatProtocol, [5] * (SIZE // 2)


def read(model: ServedModel, route: Route, data: bytes) -> str:
    try:
        route(model, Bodies(model.limits).parse([data]))
    except HotloopError as error:
        return str(error)[:70]
    return "accepted"


def main(name: str) -> None:
    with closing(Engine(name, EngineOptions(kv_swap_gb=0))) as engine, ThreadPoolExecutor(1) as reader:
        with closing(Frontend.of(engine, RequestLimits())) as frontend:
            model = ServedModel(["*"], frontend, "")
            print(f"{'body':24} {'total s':>8} {'held s':>8}")
            for label, route, body in cases():
                data = json.dumps(body, separators=(",", ":")).encode()
                del body
                start = last = time.process_time()
                outcome, held, done = reader.submit(read, model, route, data), 0.0, False
                while not done:
                    done = outcome.done()
                    time.sleep(0.002)
                    held, last = max(held, time.process_time() - last), time.process_time()
                print(f"{label:24} {last - start:8.2f} {held:8.2f}  {outcome.result()}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
