"""The commands, on a model that embeds."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support.pooling import DOCUMENTS, EMBEDDER, LONG, QUERY, TEXTS, scores, vectors
from support.serving import CHAT, eventually, user

HOTLOOP = sys.executable, "-m", "hotloop"


def hotloop(*arguments, status=0, **options):
    done = subprocess.run([*HOTLOOP, *arguments], input="", capture_output=True, text=True, **options)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


def batch_of(folder, requests):
    """Writes a batch file, and returns the arguments that answer it."""
    lines = [json.dumps({"custom_id": str(n), "url": url, "body": body}) for n, (url, body) in enumerate(requests)]
    (folder / "in.jsonl").write_text("\n".join(lines))
    return "batch", folder / "in.jsonl", folder / "out.jsonl", "--model", EMBEDDER


def results_in(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def test_a_batch_file_gets_pythons_bits_and_a_bad_line_fails_alone(embedder, tmp_path):
    requests = [("/v1/embeddings", {"input": given}) for given in (TEXTS, [QUERY, LONG], TEXTS[3])]
    requests += [("/v2/rerank", {"query": QUERY, "documents": DOCUMENTS}), (CHAT, {"messages": user("a")})]
    requests += [("/score", {"queries": QUERY, "documents": DOCUMENTS})]
    assert "4 answered and 2 failed" in hotloop(*batch_of(tmp_path, requests)).stderr
    many, too_long, one, ranked, chat, scored = results_in(tmp_path)
    assert [own["embedding"] for own in many["response"]["body"]["data"]] == vectors(embedder.embed(TEXTS))
    assert one["response"]["body"]["data"][0]["embedding"] == many["response"]["body"]["data"][3]["embedding"]
    assert [own["score"] for own in scored["response"]["body"]["data"]] == scores(embedder.score(QUERY, DOCUMENTS))
    assert [own["index"] for own in ranked["response"]["body"]["results"]] == [1, 0, 2]
    assert "entry 1 has 602 tokens" in too_long["error"]["message"] and "cannot chat" in chat["error"]["message"]


@pytest.mark.long
def test_a_batch_of_long_lines_keeps_what_was_done_at_ctrl_c(embedder, tmp_path):
    arguments = batch_of(tmp_path, [("/v1/embeddings", {"input": ["a"] * 600, "dimensions": 2})] * 12)
    with subprocess.Popen([*HOTLOOP, *arguments]) as process:
        eventually(lambda: (tmp_path / "out.jsonl").exists() and (tmp_path / "out.jsonl").stat().st_size, 300)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert 0 < len(results_in(tmp_path)) < 12 and "resuming" in hotloop(*arguments).stderr
    found = {tuple(own["embedding"]) for line in results_in(tmp_path) for own in line["response"]["body"]["data"]}
    assert len(results_in(tmp_path)) == 12 and [*map(list, found)] == vectors(embedder.embed("a", dimensions=2))


@pytest.mark.long
def test_run_refuses_and_the_timing_commands_work(cache_folder, tmp_path):
    assert "cannot chat" in hotloop("run", "Hello", "-m", EMBEDDER, status=1).stderr
    assert "one text of 16" in hotloop("bench", EMBEDDER, "--repeats=1").stdout
    assert "Prefill of 32 tokens in each of" in hotloop("explain", EMBEDDER).stdout
    assert "attention" in hotloop("explain", EMBEDDER, "--dump", tmp_path / "dump").stdout
    for name in "kernels", "weights":  # The tuning must not reach the other tests.
        (tmp_path / name).symlink_to(cache_folder / name)
    assert "ms tuned" in hotloop("tune", EMBEDDER, env=os.environ | {"HOTLOOP_CACHE_DIR": str(tmp_path)}).stdout
