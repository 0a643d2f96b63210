"""What speculative decoding gains when quoting, editing and repeating earlier answers, and what it costs on free prose.

    python benchmarks/speculation.py
    python benchmarks/speculation.py --model LARGE --draft SMALL

Two engines take turns every few tokens of the same answer, so that both meet the same neighbours on a shared host.
"""

import argparse
import time
from contextlib import ExitStack
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from itertools import islice
from statistics import mean

from hotloop import LLM, SamplingParams

TURN_TOKENS = 16
NOTICE = """Dear residents,

The water supply in the north wing will be shut off on Tuesday from eight in the morning until about two in the \
afternoon, while the old pumps in the basement are replaced. Please fill a few bottles the evening before, and \
keep your taps closed during the work. The laundry room will stay locked on Tuesday, and the lift may be slow, \
because the workers need it for their tools. When the water comes back it may look brown for a minute or two; \
let it run until it is clear. If you need help carrying water, tell the caretaker by Monday at noon. We are \
sorry for the trouble, and thank you for your patience."""
CODE = """def summarise(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price -= price * order["discount"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + price * (1 + tax_rate)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for customer, amount in ranked[:10]:
        print(f"{customer:<30} {amount:10.2f}")
    return dict(ranked)"""
MISSPELLED = NOTICE.replace("basement", "basment").replace("because", "becuase").replace("patience", "patiense")
TASKS = {  # instructions, each with its text
    "quoting": [("Repeat this letter word for word:", NOTICE), ("Repeat this code word for word:", CODE)],
    "editing": [
        ("Fix the spelling mistakes in this letter:", MISSPELLED),
        ("Rename totals to sums in this code:", CODE),
    ],
    "free prose": [
        (question, "")
        for question in ("Tell a story about a lighthouse.", "Why is the sky blue?", "How should I learn to cook?")
    ],
}

# An agent that tries a task several times. Each try is a new conversation, whose prompt lacks the earlier answers.
_TASK = "Write a Python function that reads orders from a CSV file and returns the total for each customer."
_NOTES = "", "Add a docstring.", "The last try failed: KeyError 'total'.", "Add a docstring. Skip cancelled orders."
_TESTS = "Write pytest tests for a function total_by_customer(path) that reads a CSV file."
AGENT = [(f"{task} {note}", "") for note in _NOTES for task in (_TASK, _TESTS)]


def race(llms: list[LLM], instruction: str, text: str, params: SamplingParams) -> tuple[int, list[float], float]:
    """The tokens after the first, each engine's seconds for them, and how like the text the answer is."""
    if text:  # or a model that gets stuck in a loop would flatter the drafts
        params = replace(params, max_tokens=len(llms[0]._frontend.tokenizer.encode(text)))
    question = [{"role": "user", "content": f"{instruction}\n\n{text}".strip()}]
    streams = [llm.stream(question, params) for llm in llms]
    answers, seconds = [[next(stream)] for stream in streams], [0.0] * len(llms)
    while not all(answer[-1].finish_reason for answer in answers):
        for index, stream in enumerate(streams):
            start = time.perf_counter()
            answers[index] += islice(stream, TURN_TOKENS)
            seconds[index] += time.perf_counter() - start
    if answers[0] != answers[1]:
        raise SystemExit("the answers differ")
    likeness = SequenceMatcher(None, text.split(), "".join(piece.text for piece in answers[0]).split()).ratio()
    return len(answers[0]) - 1, seconds, likeness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="ngram", help="or a model")
    parser.add_argument("--quantization", default="q4")
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    print(
        "| Task | Temperature | Plain | Speculative | Ratio | Drafts accepted | Likeness |",
        "|---|--:|--:|--:|--:|--:|--:|",
        sep="\n",
    )
    with ExitStack() as stack:
        load = partial(LLM, flags.model, quantization=flags.quantization, kv_swap_gb=0)
        engines = [stack.enter_context(load(speculative=own)) for own in ("none", flags.draft)]
        counts = engines[1]._engine.core.scheduler.totals[b""]
        prose = TASKS["free prose"]
        rows = [*((task, 0.0, [], TASKS[task]) for task in TASKS), ("free prose", 0.7, [], prose)]
        rows += [("asked again", 0.7, prose, prose), ("an agent's retries", 0.0, [], AGENT)]
        for task, temperature, earlier, questions in rows:
            params, races = SamplingParams(temperature=temperature, seed=1, max_tokens=200), []
            drafted = accepted = 0
            for _ in range(flags.rounds):
                engines[1].reset_prefix_cache()  # or each round would draft from the one before
                for question in earlier:
                    race(engines, *question, params)
                counts.drafted = counts.accepted = 0
                races += [race(engines, *question, params) for question in questions]
                drafted, accepted = drafted + counts.drafted, accepted + counts.accepted
            tokens = sum(count for count, _, _ in races)
            plain, drafting = (tokens / sum(seconds[index] for _, seconds, _ in races) for index in range(2))
            speeds = f"{plain:.1f} | {drafting:.1f} | **{drafting / plain:.2f}x**"
            shares = f"{accepted / max(drafted, 1):.0%} | {mean(race[2] for race in races):.0%}"
            print(f"| {task} | {temperature} | {speeds} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
