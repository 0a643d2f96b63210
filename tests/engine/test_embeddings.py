"""`embed`, `score` and `classify` in Python, on real models."""

import asyncio
import logging
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest

from hotloop import LLM, AsyncLLM, InputError, PoolingParams

from support.checkpoints import REAL
from support.interrupts import at_line
from support.pooling import CLASSIFIER, DOCUMENTS, EMBEDDER, LONG, QUERY, RERANKER, TEXTS, scores, vectors
from support.serving import user

CLS, SEP = 101, 102


def is_idle(llm):
    llm.reset_prefix_cache()  # This makes the engine drop what was abandoned.
    return not any(own.running or own.waiting for own in llm._engine.core.stats().tenants.values())


def test_a_vector_is_the_same_alone_and_in_any_batch(embedder):
    alone = [embedder.embed(text)[0] for text in TEXTS]
    assert embedder.embed(TEXTS) == alone
    assert embedder.embed(reversed(TEXTS * 2)) == (alone * 2)[::-1]
    assert embedder.embed([own.prompt_token_ids for own in alone]) == alone
    assert embedder.embed(TEXTS[:5] * 14) == alone[:5] * 14  # So many are tokenised on several threads.
    with ThreadPoolExecutor(4) as pool:
        assert [own for (own,) in pool.map(embedder.embed, TEXTS)] == alone
    assert np.allclose(np.linalg.norm(vectors(alone), axis=1), 1) and pickle.loads(pickle.dumps(alone)) == alone


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 1, "max_num_batched_tokens": 40},
        pytest.param({"threads": 3, "max_num_batched_tokens": 2048}, marks=pytest.mark.long),
        pytest.param({"threads": 5, "max_num_seqs": 2, "max_model_len": 200}, marks=pytest.mark.long),
        pytest.param({"max_num_batched_tokens": 1, "fusion": False}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_no_engine_option_changes_a_bit(embedder, options, request):
    with LLM(EMBEDDER, **options) as other:
        assert other.embed(TEXTS) == embedder.embed(TEXTS)
    if request.node.get_closest_marker("long"):
        with LLM(RERANKER, **options) as other:
            assert other.score(QUERY, TEXTS) == request.getfixturevalue("reranker").score(QUERY, TEXTS)


def test_both_kinds_of_model_score(embedder, reranker):
    for llm in embedder, reranker:
        found = scores(llm.score(QUERY, DOCUMENTS))
        assert found[1] > found[0] > found[2]
        assert found == scores(llm.score([QUERY] * 3, DOCUMENTS)) == [scores(llm.score(QUERY, d))[0] for d in DOCUMENTS]
        assert llm.score(QUERY, []) == [] and is_idle(llm)
    query, *documents = vectors(embedder.embed([QUERY, *DOCUMENTS]))
    assert scores(embedder.score(QUERY, DOCUMENTS)) == pytest.approx(np.dot(documents, query), abs=1e-6)
    assert embedder.embed([]) == [] and len(reranker.classify(QUERY)[0].outputs.probs) == 1


def test_dimensions_prompts_and_special_tokens(embedder):
    raw, short = (
        embedder.embed(QUERY, **own)[0].outputs.data for own in ({"use_activation": False}, {"dimensions": 8})
    )
    assert np.linalg.norm(raw) > 2 and np.allclose(short, raw[:8] / np.linalg.norm(raw[:8]))
    assert vectors(embedder.embed(QUERY, pooling_params=PoolingParams(dimensions=8))) == [short.tolist()]
    assert embedder.embed("snow", instruction="query: ") == embedder.embed("query: snow")
    assert embedder.embed("[SEP]")[0].prompt_token_ids == [CLS, SEP, SEP]


def test_a_text_is_cut_only_on_request(embedder, reranker):
    words = LONG.split()
    assert len(embedder.embed(" ".join(words[:254]))[0].prompt_token_ids) == embedder.max_model_len == 256
    with pytest.raises(InputError, match=r"entry 1 has 257 tokens.* 256.*truncate_prompt_tokens"):
        embedder.embed(["fits", " ".join(words[:255])])
    assert embedder.embed(LONG, truncate_prompt_tokens=-1) == embedder.embed(" ".join(words[:254]))
    assert embedder.embed(LONG, tokenization_kwargs={"truncate_prompt_tokens": 4}) == embedder.embed("one two")
    assert embedder.embed(LONG, truncate_prompt_tokens=4, truncation_side="left") == embedder.embed("five six")
    with pytest.raises(InputError, match="entry 0 has 604 tokens"):
        reranker.score("one", LONG)
    assert reranker.score("one", LONG, truncate_prompt_tokens=7) == reranker.score("one", "one two three")
    assert reranker.score(LONG, LONG, truncate_prompt_tokens=7) == reranker.score("one two", "one two")


@pytest.mark.long
def test_a_text_is_never_cut_shorter_than_was_asked(embedder, reranker):
    assert embedder.embed(QUERY, truncate_prompt_tokens=257) == embedder.embed(QUERY)
    with pytest.raises(InputError, match=r"602 tokens.* 256"):
        embedder.embed(LONG, truncate_prompt_tokens=257)
    with pytest.raises(InputError, match=r"604 tokens.* 512"):
        reranker.score("one", LONG, truncate_prompt_tokens=1000)


@pytest.mark.long
def test_a_text_that_is_cut_at_its_start_keeps_its_prompt(embedder, reranker):
    options = {"instruction": "query: ", "truncation_side": "left"}
    assert embedder.embed(LONG, truncate_prompt_tokens=6, **options) == embedder.embed("query: five six")
    assert embedder.embed("one two", truncate_prompt_tokens=6, **options) == embedder.embed("query: one two")
    expected = reranker.score("query: six", "four five six")
    assert reranker.score(LONG, LONG, truncate_prompt_tokens=9, **options) == expected
    for side in "left", "right":
        with pytest.raises(InputError, match="would leave none of its text"):
            embedder.embed("snow", instruction=LONG, truncate_prompt_tokens=-1, truncation_side=side)


@pytest.mark.long
def test_lowercasing_spares_special_tokens_as_the_tokenizer_does(embedder, tmp_path):
    """This tokenizer lowercases by itself, so the setting must change nothing."""
    shutil.copytree(embedder._engine.model.checkpoint.folder.path, tmp_path, dirs_exist_ok=True)
    (tmp_path / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    texts = ["A Title [SEP] Its Abstract", "\u039b\u039f\u0393\u039f\u03a3", "[sep]"]
    with LLM(tmp_path) as lowering:
        assert lowering.embed(texts) == embedder.embed(texts)


def test_bad_input_is_refused_before_any_step(embedder, reranker, llm):
    steps = embedder._engine.core.steps
    for cause, call in {
        "entry 1 must be text": lambda: embedder.embed(["a", None]),
        "must be text, not b": lambda: embedder.embed(b"a"),
        "surrogate": lambda: embedder.embed("\ud800"),
        "token ids run": lambda: embedder.embed([[CLS], [30522]]),
        "holds -1": lambda: embedder.embed([CLS, -1]),
        "entry 0 is empty": lambda: embedder.embed([[]]),
        "take no prompt": lambda: embedder.embed([CLS], instruction="query: "),
        "has 257 tokens": lambda: embedder.embed([CLS] * 257),
        "dimensions.*384": lambda: embedder.embed("a", dimensions=385),
        "no room": lambda: embedder.embed("a", truncate_prompt_tokens=2),
        "no prompt called": lambda: embedder.embed("a", prompt_name="absent"),
        "instruction has over": lambda: embedder.embed("a", instruction=" " * 20_000),
        "priority": lambda: embedder.embed("a", priority=2**63),
        "lora_request": lambda: embedder.embed("a", lora_request="one"),
        "dimension": lambda: embedder.embed("a", dimension=3),
        "2 queries and 3 documents": lambda: embedder.score(["a", "b"], DOCUMENTS),
        "has no classes": lambda: embedder.classify("a"),
        "cannot chat": lambda: embedder.chat(user("a")),
        "or generate": lambda: embedder.generate("a"),
        "embeds or scores": lambda: embedder.stream("a"),
        "scores and no embeddings": lambda: reranker.embed("a"),
        "dimensions is for embeddings": lambda: reranker.score("a", "b", dimensions=1),
        "generates text.*pooling": lambda: llm.embed("a"),
        "scores or classes": lambda: llm.score("a", "b"),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()
    assert embedder._engine.core.steps == steps


def test_a_long_list_shows_progress(embedder, caplog):
    with caplog.at_level(logging.INFO, "hotloop"):
        embedder.embed([[CLS]] * 999)
        assert not caplog.text
        embedder.embed([[CLS]] * 1000)
        assert "encoding" in caplog.text


def test_a_query_does_not_wait_for_a_long_list(embedder):
    job = embedder._frontend.pooler.embed(DOCUMENTS * 500, PoolingParams(), "prompts")
    with closing(embedder._engine.stream(job.request())) as outputs:
        next(outputs)
        steps = embedder._engine.core.steps
        embedder.embed(QUERY)
        assert embedder._engine.core.steps == steps + 1 and next(outputs).unfinished > 1000
    assert is_idle(embedder)


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.long)])
def test_ctrl_c_can_land_on_any_line(embedder, stride):
    def interrupt():
        raise KeyboardInterrupt

    expected = embedder.embed(TEXTS[:2])
    for line in count(0, stride):
        try:
            with at_line(line, interrupt, ["engine/engine", "engine/pooling", "engine/request"]) as fired:
                embedder.embed(TEXTS[:2])
        except KeyboardInterrupt:
            pass
        assert embedder.embed(TEXTS[:2]) == expected and is_idle(embedder)
        if not fired:
            break
    assert line > 50


@pytest.mark.long
def test_async_llm_gives_the_same_and_can_be_cancelled(embedder, reranker):
    async def check():
        async with AsyncLLM(EMBEDDER) as one, AsyncLLM(RERANKER) as other:
            endless = asyncio.create_task(one.embed([TEXTS[-1]] * 20_000))
            assert await one.embed(TEXTS) == embedder.embed(TEXTS) and await one.embed([]) == []
            while not one._client.stats.tenants[b""].running:
                await asyncio.sleep(0.01)
            endless.cancel()
            await asyncio.wait([endless])
            assert await one.score(QUERY, TEXTS) == embedder.score(QUERY, TEXTS)
            assert not one._client.stats.tenants[b""].running
            assert await other.score(QUERY, TEXTS) == reranker.score(QUERY, TEXTS)
            assert await other.classify(TEXTS) == reranker.classify(TEXTS)
            with pytest.raises(InputError, match="cannot chat"):
                await one.generate("a")

    asyncio.run(check())


@pytest.mark.long
def test_a_chat_model_embeds_and_reranks_if_it_is_told_how(llm):
    with LLM(REAL, pooling="last", max_model_len=256) as embedder:
        assert embedder.embed(TEXTS[1:]) == [embedder.embed(text)[0] for text in TEXTS[1:]]
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}Relevant:"
    with LLM(REAL, pooling="rank", max_model_len=64, chat_template=template) as reranker:
        for query, document, limit in (QUERY, "<|im_end|>", None), (QUERY, LONG, -1), (LONG, LONG, 30):
            (result,) = reranker.score(query, document, truncate_prompt_tokens=limit)
            ids, tokenizer = result.prompt_token_ids, llm.get_tokenizer()
            assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
            assert tokenizer.decode(ids).endswith("Relevant:") and 0 < result.outputs.score < 1
            assert limit is None or len(ids) == (64 if limit == -1 else limit)
        with pytest.raises(InputError, match="maximum context length is 64"):
            reranker.score(QUERY, LONG)


@pytest.mark.long
def test_a_classifier_gives_probabilities():
    with LLM(CLASSIFIER) as llm:
        good, bad = (own.outputs.probs for own in llm.classify(["A wonderful film.", "A dreadful film."]))
        assert good[1] > 0.99 and bad[0] > 0.99 and sum(good) == pytest.approx(1)
        assert max(llm.classify("A wonderful film.", use_activation=False)[0].outputs.probs) > 2
        with pytest.raises(InputError, match="2 classes"):
            llm.score("a", "b")
