"""How much of the Python API's rate is left through HTTP, streamed, with the clients on the same cores.

python benchmarks/through_http.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import time
from statistics import median

from clients import Question, ask, hotloop_command, serving, text

from hotloop import LLM, SamplingParams

ANSWER_TOKENS = 128


def questions(count: int) -> list[Question]:
    return [Question([{"role": "user", "content": text(16)}], ANSWER_TOKENS) for _ in range(count)]


def direct(llm: LLM, count: int) -> float:
    params, start = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True), time.perf_counter()
    llm.chat([question.messages for question in questions(count)], params, use_tqdm=False)
    return count * ANSWER_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    print("| Requests at once | Python API | HTTP | Share | Range |", "|--:|--:|--:|--:|--:|", sep="\n")
    with LLM(flags.model, quantization="q4", speculative="none") as llm, serving(hotloop_command(flags.model)) as port:
        for count in 1, 8, 32:
            rounds = [(direct(llm, count), ask(port, questions(count))[0]) for _ in range(flags.rounds + 1)][1:]
            shares = [served / own for own, served in rounds]
            rates = " | ".join(f"{median(column):.0f}" for column in zip(*rounds, strict=True))
            print(f"| {count} | {rates} | **{median(shares):.0%}** | {min(shares):.0%} to {max(shares):.0%} |")


if __name__ == "__main__":
    main()
