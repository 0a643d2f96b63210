"""Outside clients, unchanged, against a real server: lm-eval, LiteLLM, Cohere's SDK, Codex and Claude Code."""

import json
import os
import re
import subprocess

import pytest

from hotloop import SamplingParams

from support.agents import run_agent
from support.checkpoints import REAL
from support.pooling import DOCUMENTS, EMBEDDER, LONG, QUERY, RERANKER, scores, vectors
from support.serving import Server

pytestmark = pytest.mark.long

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
QUESTION = "The capital of {{country}} is"
TASKS = {
    "chosen": {"output_type": "multiple_choice", "doc_to_choice": [*CAPITALS.values()], "doc_to_target": "label"},
    "written": {
        "output_type": "generate_until",
        "doc_to_target": " {{capital}}",
        "generation_kwargs": {"until": [".", ","], "do_sample": False, "max_gen_toks": 8},
    },
}
LITELLM = """
import json, sys
import litellm, pydantic

class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    letters: set[int] = pydantic.Field(max_length=3)

url, answers = sys.argv[1], {}
schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
for provider, base in ("hosted_vllm", url + "/v1"), ("openai", url + "/v1"), ("anthropic", url):
    asked = {"model": provider + "/smol", "api_base": base, "api_key": "any", "temperature": 0, "max_tokens": 80}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    chunks = litellm.completion(messages=messages, tools=tools, tool_choice="required", stream=True,
                                parallel_tool_calls=False, **asked)
    message = litellm.stream_chunk_builder(list(chunks)).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is raining."}
    after = litellm.completion(messages=[*messages, message, result], tools=tools, **asked).choices[0].message
    shaped = litellm.completion(messages=messages, response_format=Place, **asked).choices[0].message
    Place.model_validate_json(shaped.content)
    went_on = bool(after.content or after.tool_calls)
    answers[provider] = [call.function.name, json.loads(call.function.arguments), went_on]
print(json.dumps(answers))
"""

COHERE = """
import json, sys
import cohere

embed_url, embedder, rerank_url, reranker, query, *texts = sys.argv[1:]
old, new = cohere.Client("any", base_url=embed_url), cohere.ClientV2("any", base_url=embed_url)
asked = {"model": embedder, "texts": texts, "input_type": "search_document"}
typed = new.embed(**asked, embedding_types=["float", "ubinary"])
found = {"vectors": [old.embed(**asked).embeddings, typed.embeddings.float_], "bits": typed.embeddings.ubinary}
found["warnings"] = typed.meta.warnings
try:
    new.embed(**asked, truncate="NONE")
except cohere.BadRequestError as error:
    found["refusal"] = error.body["error"]["code"]
for kind in cohere.Client, cohere.ClientV2:
    ranked = kind("any", base_url=rerank_url).rerank(model=reranker, query=query, documents=texts, top_n=2)
    found[kind.__name__] = [[own.index, own.relevance_score] for own in ranked.results]
print(json.dumps(found))
"""


def run_client(folder, *arguments):
    if not (python := os.environ.get("CLIENTS_PYTHON")):
        pytest.skip("CLIENTS_PYTHON does not name a Python with lm-eval, LiteLLM and Cohere's SDK")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    options = {"cwd": folder, "env": os.environ | offline, "capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run([python, *arguments], **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_lm_eval_scores_and_generates_as_python_does(server, llm, tmp_path):
    rows = [{"country": country, "capital": city, "label": n} for n, (country, city) in enumerate(CAPITALS.items())]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
        metric = {"metric": "acc" if name == "chosen" else "exact_match", "aggregation": "mean"}
        task = task | data | {"task": name, "doc_to_text": QUESTION, "metric_list": [metric]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    # With no tokenizer of its own, it uses the server's.
    model = "--model", "local-completions", "--model_args", f"model={REAL},base_url={server.url}/v1/completions"
    tasks = "--include_path", ".", "--tasks", ",".join(TASKS), "--output_path", "out", "--log_samples"
    run_client(tmp_path, "-m", "lm_eval", *model, *tasks)

    (results,) = (json.loads(path.read_text())["results"] for path in tmp_path.glob("out/*/results_*.json"))
    assert results["chosen"]["acc,none"] == 1 and results["written"]["exact_match,none"] >= 0.5
    (samples,) = tmp_path.glob("out/*/samples_chosen_*.jsonl")
    first = json.loads(samples.read_text().splitlines()[0])
    (own,) = llm.generate("The capital of France is Paris", SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert float(first["filtered_resps"][0][0]) == own.prompt_logprobs[-1][own.prompt_token_ids[-1]].logprob


def test_coheres_sdk_embeds_and_reranks(embedder, reranker, embed_server, rerank_server, tmp_path):
    texts, servers = [*DOCUMENTS, LONG], [embed_server.url, EMBEDDER, rerank_server.url, RERANKER]
    found = json.loads(run_client(tmp_path, "-c", COHERE, *servers, QUERY, *texts))
    assert found["vectors"] == [vectors(embedder.embed(texts, truncate_prompt_tokens=-1))] * 2
    assert [len(bits) for bits in found["bits"]] == [384 // 8] * len(texts)
    assert found["warnings"][0].endswith(": 3") and found["refusal"] == "context_length_exceeded"
    expected = scores(reranker.score(QUERY, DOCUMENTS))
    assert found["Client"] == found["ClientV2"] == [[1, expected[1]], [0, expected[0]]]


def test_litellm_calls_tools_and_parses_a_schema(server, tmp_path):
    answers = json.loads(run_client(tmp_path, "-c", LITELLM, server.url).splitlines()[-1])
    assert answers == {name: ["weather", {"city": "Paris"}, True] for name in ("hosted_vllm", "openai", "anthropic")}


def test_codex_learns_that_its_prompt_overflows(chatty, tmp_path):
    with Server(chatty, "--served-model-name=*", "--max-model-len=1024") as server:
        done = run_agent("codex", server.url, tmp_path, "Hello")
    assert "ran out of room in the model's context window" in done.stderr


@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_an_agent_reads_a_file_with_smollm3(agent, tmp_path):
    """An agent's prompt has thousands of tokens, whose prefill takes minutes on a small machine."""
    (work := tmp_path / "work").mkdir()
    (work / "notes.txt").write_text("The code word is marmalade.\n")
    if agent == "codex":
        # Codex must outlast a wait for the first token that is longer than its limit on silence.
        tool, flags = "exec_command tool with the command `cat notes.txt`", ()
        settings = {"provider": "stream_idle_timeout_ms = 60000\nstream_max_retries = 0"}
    else:
        # Claude Code always asks for thinking, and with that this model's greedy answer does not end.
        tool, flags = f"Read tool on {work / 'notes.txt'}", ("--tools", "Read,Glob,Grep")
        settings = {"CLAUDE_CODE_EXTRA_BODY": json.dumps({"chat_template_kwargs": {"enable_thinking": False}})}
    defaults = "--temp=0", "--default-chat-template-kwargs", '{"enable_thinking": false}'
    with Server("HuggingFaceTB/SmolLM3-3B", "--served-model-name=*", "--max-model-len=32768", *defaults) as server:
        task = f"Call the {tool} and tell me its output."
        done = run_agent(agent, server.url, tmp_path, task, *flags, seconds=1500, **settings)
        print(server.log, done.stdout, done.stderr[-3000:])
        assert done.returncode == 0 and "marmalade" in done.stdout
        assert len(cached := re.findall(r"prompt tokens \((\d+) cached\)", server.log)) > 1 and int(cached[-1]) > 2048
