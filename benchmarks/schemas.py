"""How many schemas of JSONSchemaBench are accepted, and whether the finished answers to them are valid.

    python benchmarks/schemas.py --data jsonschemabench/data --seed 2 --count 500 --answers 40

Each accepted schema gets random walks through the engine's own matcher, which reach far more of a grammar than a model
does. The first small schemas are also answered by the model. The `jsonschema` library judges the results, with the
formats that it can check: install `jsonschema[format-nongpl]` for all of them.
"""

import argparse
import json
import random
import time
from collections import Counter
from pathlib import Path

import jsonschema
import numpy as np
from huggingface_hub import snapshot_download

from hotloop import LLM, InputError, SamplingParams, StructuredOutputsParams
from hotloop.config import RequestLimits
from hotloop.core.json_config import Folder
from hotloop.frontend.constraints import json_format
from hotloop.structured_output.lark import json_of
from hotloop.structured_output.matcher import GrammarBackend
from hotloop.structured_output.strict import enforceable
from hotloop.structured_output.trial import try_out

MAX_WALK_TOKENS, MAX_PROMPT_CHARS = 1500, 2500


class Walker:
    """Draws tokens from a matcher's masks. It leans to punctuation, and more so as it goes on, so that walks end."""

    def __init__(self, model):
        folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json"]))
        config = json.loads((folder / "config.json").read_text())
        size, self.ends = config["vocab_size"], np.atleast_1d(config["eos_token_id"]).tolist()
        self.backend = GrammarBackend(Folder(folder), size, size, self.ends)
        pieces = [self.backend.tokenizer.decode_bytes([token]) for token in range(size)]
        self.marks = np.array([bool(piece) and not piece.strip(b'",:[]{}@./ ') for piece in pieces])
        self.closers = np.array([bool(piece) and not piece.strip(b'"]}') for piece in pieces])
        self.closers[self.ends] = self.marks[self.ends] = True

    def walk(self, grammar, chooser):
        """Returns how the walk ended, and its text or its error."""
        matcher, tokens = self.backend.matcher(grammar, None), []
        while len(tokens) < MAX_WALK_TOKENS:
            while not matcher.prepare(tokens, 0, [], 0):
                time.sleep(1e-4)
            data = np.frombuffer(matcher.collect(0, time.monotonic() + 600), np.uint8)
            mask = np.unpackbits(data, bitorder="little")[: len(self.marks)].astype(bool)
            if not mask.any():
                return "error", matcher.error
            draw = chooser.random()
            liked = mask & (self.closers if draw < len(tokens) / 300 else self.marks if draw > 0.7 else True)
            if (token := int(chooser.choice(np.flatnonzero(liked if liked.any() else mask)))) in self.ends:
                return "stop", self.backend.tokenizer.decode_str(tokens)
            tokens.append(token)
        return "length", ""


def grammar_of(text):
    """Takes the front end's steps, with its default limits on size."""

    def check_size(schema):
        if len(json.dumps(schema, separators=(",", ":"))) > RequestLimits.max_schema_chars:
            raise InputError("the schema is over --max-schema-chars")
        return schema

    schema = check_size(enforceable(check_size(json_format(text, "schema").value), "schema"))
    try_out(grammar := "start: " + json_of(schema, lenient=False))
    return grammar


def verdict(text, schema):
    kind = jsonschema.validators.validator_for(schema)
    try:
        error = next(kind(schema, format_checker=kind.FORMAT_CHECKER).iter_errors(json.loads(text)), None)
    except json.JSONDecodeError as failure:
        return "invalid", str(failure)
    except Exception as failure:  # The library cannot read every schema, such as one with \p{L} in a pattern.
        return "not judged", repr(failure)
    return ("invalid", f"{error.json_path}: {error.message}") if error else ("valid", "")


def record(tally, path, ending, text):
    outcome, why = verdict(text, json.loads(path.read_text())) if ending == "stop" else (ending, text)
    tally[outcome] += 1
    if outcome not in ("valid", "length"):
        print(f"{outcome}: {path.parent.name}/{path.name}: {ascii(why)[:300]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the data folder of JSONSchemaBench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0, help="orders the schemas")
    parser.add_argument("--skip", type=int, default=0, help="schemas to pass over, to get a sample apart from another")
    parser.add_argument("--count", type=int, default=300, help="schemas in the sample")
    parser.add_argument("--walks", type=int, default=3, help="random walks for each schema")
    parser.add_argument("--answers", type=int, default=0, help="schemas that the model answers")
    flags = parser.parse_args()

    paths = sorted(flags.data.rglob("*.json"))
    random.Random(flags.seed).shuffle(paths)
    sample, walker = paths[flags.skip : flags.skip + flags.count], Walker(flags.model)
    accepted, walks, answers = [], Counter(), Counter()
    for path in sample:
        try:
            grammar = grammar_of(path.read_text())
        except InputError as error:
            print(f"refused: {path.parent.name}/{path.name}: {error}", flush=True)
            continue
        accepted.append(path)
        for number in range(flags.walks):
            record(walks, path, *walker.walk(grammar, random.Random(f"{path.name} {number}")))
    print(f"accepted: {len(accepted)} of {len(sample)} ({len(accepted) / len(sample):.1%})\nwalks: {dict(walks)}")

    if small := [path for path in accepted if len(path.read_text()) < MAX_PROMPT_CHARS][: flags.answers]:
        with LLM(flags.model) as llm:
            for path in small:
                schema = json.loads(path.read_text())
                asked = StructuredOutputsParams(json=schema)
                params = SamplingParams(max_tokens=300, temperature=0.7, seed=flags.seed, structured_outputs=asked)
                prompt = f"Write a short example of JSON that fits this schema: {json.dumps(schema)}"
                answer = llm.chat([{"role": "user", "content": prompt}], params)[0].outputs[0]
                record(answers, path, answer.finish_reason, answer.text)
        print(f"answers: {dict(answers)}")


if __name__ == "__main__":
    main()
