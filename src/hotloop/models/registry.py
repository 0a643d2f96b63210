"""Model families, found by the `model_type` in config.json."""

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.models import (
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    granite_moe,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from hotloop.models.layers.model import Model, text_of

FAMILIES = {
    "llama": llama.build,
    "smollm3": smollm3.build,
    "mistral": mistral.build,
    "ministral": mistral.build,
    "mixtral": mixtral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3_moe.build,
    "qwen3_5": text_of(qwen3_5.build, tied=False),
    "qwen3_5_text": qwen3_5.build,
    "qwen3_5_moe": text_of(qwen3_5.build_moe, tied=False),
    "qwen3_5_moe_text": qwen3_5.build_moe,
    "gemma2": gemma2.build,
    "gemma3": text_of(gemma3.build, tied=True),
    "gemma3_text": gemma3.build,
    "gemma4": text_of(gemma4.build, tied=True),
    "gemma4_text": gemma4.build,
    "gemma4_unified": text_of(gemma4.build_unified, tied=True),
    "gemma4_unified_text": gemma4.build_unified,
    "phi3": phi3.build,
    "granite": granite.build,
    "granitemoe": granite_moe.build,
    "gpt2": gpt2.build,
    "gpt_oss": gpt_oss.build,
}


def build_model(config: JsonConfig) -> Model:
    family = config.get_str("model_type")
    if family not in FAMILIES:
        config.fail(f"the architecture {brief(family)} is not supported; supported: {', '.join(FAMILIES)}")
    for section in config, config.get_object("text_config"):
        if "quantization_config" in section:
            method = section.get_object("quantization_config").get_str("quant_method", "an unnamed method")
            if (family, method) != ("gpt_oss", "mxfp4"):
                section.fail(
                    f"weights quantised with {brief(method)} are not supported; "
                    "supported: unquantised safetensors, gpt_oss with mxfp4, and GGUF files"
                )
        if "dual_chunk_attention_config" in section:
            section.fail("dual_chunk_attention_config is not supported; remove it to use ordinary attention")
        for name, causal in ("is_causal", True), ("use_bidirectional_attention", False), ("add_cross_attention", False):
            for_images = section.values.get(name) == "vision"
            if not for_images and (section.values.get(name) == "all" or section.get_bool(name, causal) != causal):
                section.fail(f"{name} must be {str(causal).lower()}: only causal self-attention is supported")
    return FAMILIES[family](config)
