"""Lists the supported GGUF architectures, by the `general.architecture` of a file."""

import json

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.weights.gguf.architecture import Tensors
from hotloop.weights.gguf.architectures import (
    bert,
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    lfm,
    llama,
    mamba,
    muse_glimmer,
    qwen,
    qwen3_5,
    qwen3_next,
)
from hotloop.weights.gguf.keys import Keys, refuse_foreign
from hotloop.weights.gguf.pooling import pooling_files

ARCHITECTURES = {
    "bert": bert.BERT,
    "deepseek2": deepseek.DEEPSEEK2,
    "gemma-embedding": gemma.GEMMA_EMBEDDING,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gpt-oss": gpt_oss.GPT_OSS,
    "gpt2": gpt2.GPT2,
    "granite": llama.GRANITE,
    "granitehybrid": mamba.GRANITE_HYBRID,
    "granitemoe": llama.GRANITE,
    "lfm2": lfm.LFM2,
    "lfm2moe": lfm.LFM2_MOE,
    "lfm3": lfm.LFM3,
    "llama": llama.LLAMA,
    "mistral3": llama.MISTRAL3,
    "modern-bert": bert.MODERN_BERT,
    "muse-glimmer": muse_glimmer.MUSE_GLIMMER,
    "nemotron_h": mamba.NEMOTRON_H,
    "nemotron_h_moe": mamba.NEMOTRON_H,
    "nomic-bert": bert.NOMIC_BERT,
    "phi3": llama.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen35": qwen3_5.QWEN3_5,
    "qwen35moe": qwen3_5.QWEN3_5_MOE,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3next": qwen3_next.QWEN3_NEXT,
    "qwen3vl": qwen.QWEN3_VL,
    "qwen3vlmoe": qwen.QWEN3_VL_MOE,
    "smollm3": llama.SMOLLM3,
}


def convert(metadata: JsonConfig, tensors: Tensors) -> tuple[dict[str, str], Tensors]:
    """Returns the texts of a GGUF model's config files, and its tensors. Absent keys get llama.cpp's defaults."""
    name = metadata.get_str("general.architecture")
    if name not in ARCHITECTURES:
        metadata.fail(f"architecture {brief(name)} is not supported; supported: {', '.join(ARCHITECTURES)}")
    refuse_foreign(metadata)
    if "token_embd.weight" not in tensors:
        metadata.fail("tensor token_embd.weight is missing")
    config = ARCHITECTURES[name].config(keys := Keys(metadata, name), tensors)
    texts = pooling_files(keys, tensors, config)
    keys.refuse_unread()
    config["vocab_size"] = tensors["token_embd.weight"].shape[0]
    config["tie_word_embeddings"] = "output.weight" not in tensors
    return {"config.json": json.dumps(config), **texts}, ARCHITECTURES[name].present(tensors, config)


def outer_name(name: str) -> str:
    """Returns GGUF's name for one of the graph's tensors outside the layers. Any other name is returned unchanged."""
    known = {new: old for architecture in ARCHITECTURES.values() for old, new in architecture.outer_names.items()}
    stem, dot, ending = name.rpartition(".")
    return known.get(stem, stem) + dot + ending
