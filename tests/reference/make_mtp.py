"""Writes mtp.json, the drafts of random MTP heads in float32. Run it from tests/, with torch and transformers:

    PYTHONPATH=. python reference/make_mtp.py

transformers has no MTP head, so this one follows vLLM's, with transformers' decoder layer inside. It has one more row
than vLLM's, of zeros, which stands for the slot of the first token in hotloop's pages.
"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.checkpoints import TOKENS, write_family
from support.mtp_heads import LAYER, PROMPT_LENGTHS, add_head


def load(folder):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain)


def drafts_of(family, folder):
    """For each prompt and the model's next token, three draft tokens, each with its logit."""
    model, tensors = load(add_head(write_family(family, folder))), load_file(folder / "model.safetensors")
    swapped = {name: tensors["mtp.layers.0." + name.partition(LAYER)[2]].clone() for name in tensors if LAYER in name}
    save_file(tensors | swapped, other := folder / "other", {"format": "pt"})
    other.replace(folder / "model.safetensors")
    layer = load(folder).model.layers[1]

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + tensors[f"mtp.{name}.weight"].float())

    for length in PROMPT_LENGTHS:
        hidden = model.model(torch.tensor([TOKENS[:length]])).last_hidden_state[0]
        tokens, draft = [*TOKENS[1:length], model.lm_head(hidden[-1]).argmax().item()], []
        for _ in range(3):
            embedded = norm(model.model.embed_tokens(torch.tensor(tokens)), "pre_fc_norm_embedding")
            x = torch.cat([embedded, norm(hidden, "pre_fc_norm_hidden")], -1) @ tensors["mtp.fc.weight"].float().T
            x = torch.cat([torch.zeros_like(x[:1]), x])[None]
            angles = model.model.rotary_emb(x, torch.arange(-1, len(tokens)).expand(3, 1, -1))
            mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
            last = norm(layer(x, position_embeddings=angles, attention_mask=mask)[0, -1:], "norm")
            logit, token = model.lm_head(last[0]).max(-1)
            hidden, tokens = torch.cat([hidden, last]), [*tokens, token.item()]
            draft.append([token.item(), round(logit.item(), 4)])
        yield draft


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        drafts = {name: list(drafts_of(name, Path(scratch, name))) for name in ("qwen3_5", "qwen3_5_moe")}
    Path(__file__).with_name("mtp.json").write_text(json.dumps(drafts) + "\n")
