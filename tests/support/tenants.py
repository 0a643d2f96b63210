"""Checks that API keys learn nothing of each other."""

from support.serving import COMPLETIONS

FIRST, SECOND = {"authorization": "Bearer first"}, {"x-api-key": "second"}


def cached(server, key, **more):
    reply = server.send(COMPLETIONS, {"prompt": [7] * 100, "max_tokens": 1} | more, key)
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def check_isolation(server):
    assert [cached(server, key) for key in (FIRST, FIRST, SECOND, SECOND)] == [0, 96, 0, 96]
    assert cached(server, {"x-api-key": "first"}) == 96
    for name, expected in {"vllm:prompt_tokens_total": [300, 200], "vllm:prefix_cache_hits_total": [192, 96]}.items():
        assert [server.metric(name, key) for key in (FIRST, SECOND)] == expected
    before = server.send("/metrics", headers=SECOND).data
    cached(server, FIRST, prompt=[9] * 100)
    assert server.send("/metrics", headers=SECOND).data == before
    assert server.send("/reset_prefix_cache", b"", SECOND).json == {"success": True}
    assert [cached(server, key) for key in (FIRST, SECOND)] == [96, 0]
