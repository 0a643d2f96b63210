"""Writes outputs.json: what float32 transformers gives on the models that the tests run.

Run it in an environment of its own, with torch, transformers, gguf and ml-dtypes: `python tests/reference/make.py`.
Given a GGUF file of SmolLM2, it prints that file's logprobs instead.
text.txt is model-written, so that no model under test has seen it.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def load(model, kind=AutoModelForCausalLM, **options):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return kind.from_pretrained(model, dtype=torch.float32, **plain, **options).eval()


def logprobs(model, tokens):
    """Of each token after the first."""
    table = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].log_softmax(-1)
    return [round(value, 4) for value in table[range(len(tokens) - 1), tokens[1:]].tolist()]


def round_to_q4_0(model):
    """The weights of llama.cpp's Q4_0 file. Its 8-bit activations are left out, which flatters it a little."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0 if "embed" in name else gguf.GGMLQuantizationType.Q4_0
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    return model


@torch.no_grad()
def main():
    from support.checkpoints import (  # only this needs ml-dtypes
        GPT2,
        GRANITE_4,
        GRANITE_MOE,
        REAL,
        TOKENS,
        VARIANTS,
        write_checkpoint,
    )

    tokenizer, model = AutoTokenizer.from_pretrained(REAL), load(REAL)
    tokens = tokenizer((HERE / "text.txt").read_text(encoding="utf-8")).input_ids
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    outputs = {
        "transformers": transformers.__version__,
        "tokens": tokens,
        "float32": logprobs(model, tokens),
        "chat": CHAT,
        "chat_tokens": chat,
        "chat_answer": model.generate(torch.tensor([chat]), do_sample=False, max_new_tokens=40)[
            0, len(chat) :
        ].tolist(),
    }
    outputs["Q4_0"] = logprobs(round_to_q4_0(model.requires_grad_(False)), tokens)
    for name in GPT2, GRANITE_MOE, GRANITE_4:
        own = AutoTokenizer.from_pretrained(name)((HERE / "text.txt").read_text(encoding="utf-8")).input_ids
        outputs[name] = {"tokens": own, "float32": logprobs(load(name), own)}
    for name, changes in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            outputs[name] = logprobs(load(write_checkpoint(Path(folder), **changes)), TOKENS)
    lines = [f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in outputs.items()]
    (HERE / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


@torch.no_grad()
def print_logprobs(file):
    tokens = json.loads((HERE / "outputs.json").read_text())["tokens"]
    print(json.dumps(logprobs(load(file.parent, gguf_file=file.name), tokens)))


if __name__ == "__main__":
    print_logprobs(Path(sys.argv[1])) if sys.argv[1:] else main()
