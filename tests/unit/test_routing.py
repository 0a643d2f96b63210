"""How replicas are chosen and sized. No Ray runs here."""

import asyncio
import json
import random
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from hotloop.abi.batch import KVCacheSpec
from hotloop.cluster import balancer as balancing
from hotloop.cluster.balancer import Balancer
from hotloop.cluster.pacing import Pacer
from hotloop.cluster.placement import share_for
from hotloop.cluster.prefix_hash import prefix_hashes
from hotloop.cluster.transcript import Transcript
from hotloop.config import EngineOptions
from hotloop.core.errors import DeviceError, InputError
from hotloop.server.protocols.errors import StatusError
from hotloop.server.protocols.routes import PROTOCOLS

from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, user
from support.startup import capacity_for

SYSTEM = "You are a careful assistant. " * 200


def marks(path, **body):
    return prefix_hashes(PROTOCOLS[path], body)


def balancer_for(names):
    balancer = Balancer()
    balancer.set_replicas(names)
    return balancer


def route(balancer, marks, held=None, **options):
    """The request stays open if there is a stack to hold it."""
    with ExitStack() as stack:
        return balancer.choose((held or stack).enter_context(balancer.ticket(marks, **options)).number)


def body_for(form, texts):
    turns = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]
    whole = SYSTEM + "\n".join(texts)
    billing = f"x-anthropic-billing-header: {random.random()}\n"
    return {
        "chat": (CHAT, {"messages": [{"role": "system", "content": SYSTEM}, *turns]}),
        "responses": (RESPONSES, {"instructions": SYSTEM, "input": turns}),
        "messages": (MESSAGES, {"system": [{"type": "text", "text": billing + SYSTEM}], "messages": turns}),
        "text": (COMPLETIONS, {"prompt": whole}),
        "tokens": (COMPLETIONS, {"prompt": list(whole.encode())}),
    }[form]


@pytest.mark.parametrize("form", ["chat", "responses", "messages", "text", "tokens"])
def test_conversations_stay_put_and_a_shared_system_prompt_does_not_pile_them_up(form):
    balancer, chance = balancer_for("abcd"), random.Random(0)
    talks, homes = [[] for _ in range(48)], {}
    for turn in range(5):
        for n in chance.sample(range(48), 48):
            talks[n] += [chance.randbytes(chance.randint(70, 400)).hex() for _ in range(2 if turn else 1)]
            path, body = body_for(form, talks[n])
            chosen = route(balancer, marks(path, **body))
            assert homes.setdefault(n, chosen) == chosen
    assert sorted(Counter(homes.values())) == list("abcd") and max(Counter(homes.values()).values()) <= 14


def test_a_conversation_has_the_same_marks_in_every_protocol():
    found = [marks(path, **body) for path, body in (body_for(f, "abc") for f in ("chat", "responses", "messages"))]
    assert found[0] and found[0] == found[1] == found[2]


def test_salts_and_tools_part_prefixes_and_sampling_does_not():
    def chat(**more):
        return set(marks(CHAT, messages=user(SYSTEM), **more))

    assert chat() == chat(temperature=2, stream=True) and chat(cache_salt="a") == chat(cache_salt="a")
    assert not chat() & chat(cache_salt="a") and not chat(cache_salt="a") & chat(cache_salt="b")
    assert not chat() & chat(tools=[{"function": {"name": "f"}}])


def test_bad_bodies_have_no_marks_and_huge_ones_have_few():
    for body in [], {}, {"prompt": 1}, {"prompt": [1, "a"]}, {"prompt": ""}, {"messages": [{"role": 1}]}:
        assert not any(prefix_hashes(kind, body) for kind in PROTOCOLS.values())
    assert 0 < len(marks(CHAT, messages=user("a" * 100) * 10_000)) < 500


def test_an_overloaded_holder_is_passed_over_and_the_conversation_moves():
    balancer = balancer_for("ab")
    with ExitStack() as held:
        assert [route(balancer, [1], held) for _ in range(balancing.SLACK)] == ["a"] * balancing.SLACK
        assert route(balancer, [2, 1], held) == "b"
    assert not balancer.open and route(balancer, [3, 2, 1]) == "b"


def test_a_few_questions_on_a_document_do_not_scatter_it():
    balancer = balancer_for([f"{n:03}" for n in range(100)])
    assert len({route(balancer, [100 + n, 1]) for n in range(10)}) == 3


def test_replicas_that_are_avoided_broken_gone_or_silent():
    balancer = balancer_for("abc")
    assert [route(balancer, [1]), route(balancer, [1], avoided="a")] == ["a", "b"]
    balancer.mark_unhealthy("a")
    balancer.set_replicas("ac")  # Ray has not noticed yet
    assert route(balancer, [1]) == route(balancer, [1], avoided="c") == "c"
    balancer.set_replicas("cd")
    with balancer.ticket([1]) as ticket:
        assert "".join(balancer.choose(ticket.number) for _ in range(5)) == "ccccd" and balancer.open == {"d": 1}
    balancer.set_replicas("")
    assert route(balancer, [1]) is None and not balancer.open


def test_round_robin_ignores_prefixes():
    balancer = balancer_for("abc")
    balancer.in_turn = True
    assert "".join(route(balancer, [1]) for _ in range(6)) == "abcabc"


def test_memory_is_bounded_and_what_is_in_use_stays(monkeypatch):
    monkeypatch.setattr(balancing, "MARKS_PER_REPLICA", 50)
    balancer = balancer_for("ab")
    home = route(balancer, [0])
    for n in range(1, 500):
        route(balancer, [n, -n])
        assert route(balancer, [0]) == home
    assert balancer.remembered == 100


def test_a_responses_opening_waits_for_its_first_token_and_a_failure_continues_its_numbers():
    def event(number, **fields):
        return f"event: e\ndata: {json.dumps({'sequence_number': number, **fields})}\n\n".encode()

    transcript, opening = Transcript(RESPONSES), event(0, response={"id": "r"}) + event(1)
    assert transcript.passed(opening) == b"" and not transcript.has_begun
    assert transcript.failure(StatusError(503, "lost")).startswith(opening)
    assert transcript.passed(event(2)) == opening + event(2) and transcript.passed(event(3)) == event(3)
    lines = transcript.failure(StatusError(503, "lost")).splitlines()
    failed, error = (json.loads(line[6:]) for line in lines if line.startswith(b"data: "))
    assert (failed["sequence_number"], error["sequence_number"], error["message"]) == (4, 5, "lost")
    assert failed["response"]["id"] == "r" and failed["response"]["status"] == "failed"


def test_events_share_writes_but_the_first_and_the_last_do_not_wait():
    async def paced():
        writes = asyncio.Queue()
        pacer = Pacer(0.01, writes.put_nowait)
        for data in b"opening", b"first", b"a", b"b":
            pacer.put(data)
        assert writes.qsize() == 2
        assert [await writes.get() for _ in range(3)] == [b"opening", b"first", b"ab"]
        pacer.put(b"c")
        assert pacer.close() + b"".join(writes.get_nowait() for _ in range(writes.qsize())) == b"c"

    asyncio.run(paced())


def test_the_replicas_of_a_node_share_half_of_its_memory():
    def pages(most):
        options = share_for(EngineOptions(device="cpu", threads=4), 1, most, [{"CPU": 16}, {"CPU": 8}]).options
        return capacity_for(options, (KVCacheSpec(),), 8192, free=2400, page_bytes=(1,)).pages

    assert [pages(most) for most in (1, 3, 6)] == [(1200,), (400,), (300,)]


def test_what_a_replica_reserves():
    def reserved(nodes, least, most=None, **options):
        share = share_for(EngineOptions(**options), least, most or least, nodes)
        return share.options.threads, share.cpus, share.gpus

    nodes = [{"CPU": 16}, {"CPU": 8}]
    assert reserved(nodes, 3) == (8, 8, 0) and reserved(nodes, 1, 6) == (4, 4, 0)
    assert reserved(nodes, 3, tensor_parallel_size=2) == (4, 8, 0) and reserved(nodes, 2, threads=3) == (3, 3, 0)
    assert reserved([{"CPU": 8, "GPU": 2}], 2, device="cuda") == (1, 1, 1)
    assert reserved([{"CPU": 8, "GPU": 2}], 2, device="cpu") == (4, 4, 0)
    with pytest.raises(DeviceError, match="24 CPUs free, which is room for 1 of 2 replicas: each needs 9 CPUs"):
        reserved(nodes, 2, threads=9)
    with pytest.raises(DeviceError, match="each needs 1 CPU and 1 GPU"):
        reserved(nodes, 1, device="cuda")
    with pytest.raises(InputError, match="Ray chooses"):
        reserved(nodes, 1, device="cuda:1")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--routing=round-robin", "--routing needs --replicas"),
        ("--replicas=3 --max-replicas=2", "max_replicas"),
        ("--replicas=1", "hotloop[ray]"),
    ],
)
def test_mistakes_and_a_missing_extra_get_one_line(flags, words):
    without_ray = "import sys; sys.modules['ray'] = None; from hotloop.cli import main; main()"
    command = [sys.executable, "-c", without_ray, "serve", "any", "--port=0", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and words in result.stderr and result.stderr.count("\n") == 1
