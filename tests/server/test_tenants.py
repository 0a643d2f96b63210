"""A server with several API keys: no key can see, clear or crowd out what is another's."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from support.serving import CHAT, COMPLETIONS, MESSAGES, Server, eventually, user
from support.stored import check_stored_responses
from support.tenants import FIRST, SECOND, cached, check_isolation


def endless(server, key, **more):
    body = {"prompt": [5] * 40, "max_tokens": 30000, "ignore_eos": True, "stream": True} | more
    connection = server.open(COMPLETIONS, body, key)
    connection.response = connection.getresponse()
    return connection


def test_keys_share_no_cache_and_no_queue(chatty, no_saved_kv):
    flags = "--api-key", "first", "second", "--max-num-seqs=2", "--max-waiting=1", "--max-unread-mb=1000"
    with Server(chatty, *flags) as server:
        check_isolation(server)
        streams = [endless(server, FIRST, priority=-1) for _ in range(3)]
        with closing(endless(server, FIRST)) as refused:
            assert refused.response.status == 429
        for path in CHAT, MESSAGES:
            assert server.send(path, {"messages": user("Hi"), "max_tokens": 20}, SECOND).status == 200
        assert server.send("/reset_prefix_cache", b"", FIRST).json == {"success": False}
        eventually(lambda: server.send("/reset_prefix_cache", b"", SECOND).json["success"])
        assert "finished" not in [line.rpartition(" ")[2] for line in server.log.splitlines() if "40 prompt" in line]
        for stream in streams:
            stream.close()
    with Server(chatty, *flags, "--metrics-scope=server") as server:
        assert [cached(server, key) for key in (SECOND, FIRST)] == [0, 96]
        assert server.metric("http_requests_total", SECOND, handler=COMPLETIONS) == 2
        assert server.metric("hotloop:kv_blocks", SECOND, state="cached")
        check_stored_responses(server, FIRST, SECOND)


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({"HOTLOOP_API_KEY": ""}, [], "HOTLOOP_API_KEY is empty"),
        ({"VLLM_API_KEY": " ", "LLAMA_API_KEY": ""}, [], "VLLM_API_KEY is empty"),
        ({}, ["--host", ""], "host is empty"),
    ],
)
def test_a_variable_that_failed_to_arrive_never_opens_the_server(tiny, variables, flags, message):
    command = [sys.executable, "-m", "hotloop", "serve", tiny, "--port=0", *flags]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=100)
    assert ended.returncode == 1 and message in ended.stderr
