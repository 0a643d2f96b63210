"""Trains a tiny Qwen3.5 together with its MTP head, for mtp.py to measure where no released checkpoint is at hand.

    OMP_NUM_THREADS=1 python benchmarks/train_mtp.py --text wiki.test.raw --output FOLDER

It needs torch and transformers. The last tenth of the text is left out, so that prompts can come from there.
"""

import argparse
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from torch.nn.functional import cross_entropy
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

WIDTH, VOCABULARY, LENGTH, BATCH, RATE = 128, 1024, 128, 4, 3e-3
SIZES = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "vocab_size": VOCABULARY, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024}
SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
SIZES |= {"linear_value_head_dim": 32, "mtp_num_hidden_layers": 1}


class Head(torch.nn.Module):
    """Its members have the names that a checkpoint gives them after `mtp.`."""

    def __init__(self, config: Qwen3_5TextConfig) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (Qwen3_5RMSNorm(WIDTH) for _ in range(3))
        self.fc = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.layers = torch.nn.ModuleList([Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))])

    def forward(self, embeddings: torch.Tensor, hidden: torch.Tensor, rope: torch.nn.Module) -> torch.Tensor:
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], -1))
        mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        angles = rope(x, torch.arange(x.shape[1]).expand(3, len(x), -1))
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=150)
    flags = parser.parse_args()
    text, tokenizer = flags.text.read_text(), ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text := text[: len(text) * 9 // 10]], VOCABULARY, show_progress=False)
    tokens = torch.tensor(tokenizer.encode(text).ids)
    torch.manual_seed(0)
    kinds = ["linear_attention", "full_attention", "full_attention"]
    config = Qwen3_5TextConfig(**SIZES, layer_types=kinds, tie_word_embeddings=True)
    model = Qwen3_5ForCausalLM(config)
    head, start = Head(model.config), time.process_time()
    optimizer = torch.optim.AdamW(parameters := [*model.parameters(), *head.parameters()], RATE, weight_decay=0.1)
    while (done := (time.process_time() - start) / flags.seconds) < 1:
        optimizer.param_groups[0]["lr"] = RATE * min(30 * done, 1 - done)
        batch = tokens[torch.randint(len(tokens) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        hidden, losses = model.model(batch[:, :-1], use_cache=False).last_hidden_state, []
        for ahead in 1, 2, 3:  # The model predicts the next token, and the head each of the two after it.
            losses.append(cross_entropy(model.lm_head(hidden).flatten(0, 1), batch[:, ahead:].flatten()))
            if ahead < 3:
                hidden = head(model.model.embed_tokens(batch[:, ahead:-1]), hidden[:, :-1], model.model.rotary_emb)
        optimizer.zero_grad()
        (losses[0] + 0.3 * sum(losses[1:])).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
    print("The last batch's losses:", *(f"{loss.item():.2f}" for loss in losses))
    model.config.save_pretrained(flags.output)
    tokenizer.save(str(flags.output / "tokenizer.json"))
    tensors = model.model.state_dict(prefix="model.") | head.state_dict(prefix="mtp.")
    save_file(tensors, flags.output / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
