"""Has transformers write a tiny random checkpoint of each family, and its float32 logprobs, into families/.

Run it in the environment of make.py: `python tests/reference/make_families.py [NAME ...]`.
"""

import json
import sys
from unittest import mock

import torch
from make import HERE, load, logprobs
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config
from transformers.models.gemma4 import modeling_gemma4

sys.path.insert(0, str(HERE.parent))
from support.checkpoints import MXFP4, TOKENS, VOCABULARY

# No width is a multiple of a group or a panel, and the text is far longer than any window.
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SHAPE = _TOKENS | {
    "hidden_size": 36,
    "intermediate_size": 41,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
_WIDE_HEADS = _SHAPE | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 20}
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 45, "max_window_layers": 1}
_GEMMA = _WIDE_HEADS | {"sliding_window": 37, "query_pre_attn_scalar": 11}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3}
_GEMMA3 |= {"rope_theta": 9000.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
_PHI3 = _SHAPE | {"num_attention_heads": 3, "num_key_value_heads": 1}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 1.7, 2.0], "long_factor": [1.5, 4.0, 9.0, 20.0]}
_GRANITE = _SHAPE | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.3}
_GRANITE |= {"logits_scaling": 1.5, "attention_bias": True}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 13}
_QWEN3_MOE = _WIDE_HEADS | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 9}
_GPT2 = _TOKENS | {"n_embd": 30, "n_layer": 2, "n_head": 3, "n_positions": 310}
_QWEN3_5 = _WIDE_HEADS | {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 24}
_QWEN3_5 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
}
_QWEN3_5 |= {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}}
_QWEN3_5_MOE = {name: value for name, value in (_QWEN3_5 | _QWEN3_MOE).items() if name != "intermediate_size"}
_QWEN3_5_MOE |= {"num_hidden_layers": 2, "shared_expert_intermediate_size": 11, "linear_conv_kernel_dim": 3}
_QWEN3_5_VISION = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 2}
_QWEN3_5_VISION |= {"out_hidden_size": 36, "num_position_embeddings": 4}
_GEMMA4 = _WIDE_HEADS | {"sliding_window": 37, "global_head_dim": 40, "final_logit_softcapping": 4.0}
_GEMMA4 |= {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": VOCABULARY}
_SHARING = _GEMMA4 | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_SHARING |= {"layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"]}
_GEMMA4_MOE = _GEMMA4 | {"hidden_size_per_layer_input": 0, "num_attention_heads": 4, "num_key_value_heads": 2}
_GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
_GEMMA4_MOE |= {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 9}
_UNIFIED = _WIDE_HEADS | {"sliding_window": 37, "global_head_dim": 24, "attention_k_eq_v": True}
_UNIFIED_VISION = {
    "patch_size": 1,
    "pooling_kernel_size": 1,
    "mm_embed_dim": 4,
    "mm_posemb_size": 4,
    "output_proj_dims": 4,
}
_GPT_OSS = _SHAPE | _EXPERTS | {"head_dim": 12, "sliding_window": 37, "swiglu_limit": 1.5, "tie_word_embeddings": False}
_GPT_OSS |= {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 1, "head_dim": 4, "patch_size": 2, "position_embedding_size": 4}
_LFM2 = _SHAPE | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 7}
_LFM2_MOE = _SHAPE | {"num_hidden_layers": 3, "layer_types": _LFM2["layer_types"], "num_dense_layers": 1}
_LFM2_MOE |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 9, "routed_scaling_factor": 1.5}
_LFM3 = _WIDE_HEADS | {"num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"]}
_LFM3 |= {"sliding_window": 37}
_BARE_LFM3 = _LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}
_LFM2_VISION = _VISION | {"model_type": "siglip2_vision_model", "patch_size": 2, "num_patches": 4}
_LFM3_VISION = _VISION | {"num_key_value_heads": 1, "patch_size": 2}
_GRANITE4 = _GRANITE | {"shared_intermediate_size": 11, "mamba_n_heads": 6, "mamba_d_state": 10}
_GRANITE4_HYBRID = _GRANITE4 | _EXPERTS | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
_GRANITE4_MAMBA = _GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 2, "mamba_d_conv": 3}
_GRANITE4_MAMBA |= {"mamba_conv_bias": False, "mamba_proj_bias": True, "time_step_limit": [0.05, 0.7]}
_NEMOTRON = {name: value for name, value in _WIDE_HEADS.items() if name != "num_hidden_layers"}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 7, "n_groups": 3, "ssm_state_size": 9}
_NEMOTRON_MOE = _NEMOTRON | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 9, "num_experts_per_tok": 3}
_NEMOTRON_MOE |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5, "moe_latent_size": 14}
_NEMOTRON_MOE |= {"moe_intermediate_size": 9, "moe_shared_expert_intermediate_size": 11}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 900.0}
_MINISTRAL3 = _WIDE_HEADS | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}}
_MINISTRAL3["rope_parameters"]["llama_4_scaling_beta"] = 0.3
_PIXTRAL = _VISION | {"model_type": "pixtral", "head_dim": 4, "image_size": 4, "patch_size": 2}
_MISTRAL_SMALL = _WIDE_HEADS | {"model_type": "mistral", "sliding_window": None, "tie_word_embeddings": False}
_QWEN3_NEXT = _QWEN3_5_MOE | {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}}
_M_ROPE = {"rope_parameters": {"rope_theta": 500.0, "mrope_section": [4, 3, 3], "mrope_interleaved": True}}
_QWEN3_VISION = _QWEN3_5_VISION | {"deepstack_visual_indexes": [0]}
_MUSE = _WIDE_HEADS | {"num_hidden_layers": 3, "sliding_window": 37, "attention_bias": True, "qk_scale_factor": 1.3}
_MUSE |= {"output_multiplier": 0.7, "final_logit_softcapping": 4.0, "tie_word_embeddings": False}
_MUSE_VISION = _VISION | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
_MUSE_WHOLE = {"text_config": _MUSE, "vision_config": _MUSE_VISION, "out_hidden_size": 16, "projector_hidden_size": 4}
_DEEPSEEK = _SHAPE | {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 14, "kv_lora_rank": 64}
_DEEPSEEK |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 6, "v_head_dim": 32, "moe_intermediate_size": 9}
_DEEPSEEK |= {"n_routed_experts": 9, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5}
_GLM = _DEEPSEEK | {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 32, "v_head_dim": 64}
_GLM |= {"q_lora_rank": None, "rope_interleave": False, "n_routed_experts": 5, "n_shared_experts": 2}
_DEEPSEEK |= {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1, "attention_bias": True}
_DEEPSEEK |= {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}


def _multimodal(text, vision):
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": True}


CONFIGS = {
    "smollm3": ("smollm3", _SHAPE | {"num_hidden_layers": 4}),
    "mistral": ("mistral", _WIDE_HEADS | {"sliding_window": 50, "tie_word_embeddings": False}),
    "qwen2": ("qwen2", _SHAPE),
    "qwen2-window": ("qwen2", _SHAPE | _LATE_WINDOW),
    "qwen3": ("qwen3", _WIDE_HEADS | {"attention_bias": True}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-multimodal": (
        "gemma3",
        {"text_config": _GEMMA3, "vision_config": _VISION | {"image_size": 4, "patch_size": 2}}
        | {"mm_tokens_per_image": 1},
    ),
    "phi3": ("phi3", _PHI3 | {"sliding_window": 70}),
    "phi3-long": (
        "phi3",
        _PHI3 | {"partial_rotary_factor": 0.7, "original_max_position_embeddings": 64, "rope_scaling": _LONG_ROPE},
    ),
    "granite": ("granite", _GRANITE | {"mlp_bias": True}),
    "gpt2": ("gpt2", _GPT2),
    "gpt2-scaled": ("gpt2", _GPT2 | {"n_inner": 41, "scale_attn_by_inverse_layer_idx": True}),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "mixtral": ("mixtral", _SHAPE | _EXPERTS),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3_moe-sparse": ("qwen3_moe", _QWEN3_MOE | {"mlp_only_layers": [0]} | _LATE_WINDOW),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5_MOE),
    "qwen3_5-multimodal": ("qwen3_5", _multimodal(_QWEN3_5 | {"num_hidden_layers": 2}, _QWEN3_5_VISION)),
    "qwen3_5_moe-multimodal": ("qwen3_5_moe", _multimodal(_QWEN3_5_MOE, _QWEN3_5_VISION)),
    "gemma4": ("gemma4_text", _SHARING),
    "gemma4-moe": ("gemma4_text", _GEMMA4_MOE),
    "gemma4-multimodal": ("gemma4", _multimodal(_GEMMA4 | {"use_bidirectional_attention": "vision"}, _GEMMA4_VISION)),
    "gemma4_unified": ("gemma4_unified_text", _UNIFIED),
    "gemma4_unified-multimodal": ("gemma4_unified", _multimodal(_UNIFIED, _UNIFIED_VISION)),
    "gpt_oss": ("gpt_oss", _GPT_OSS),
    "lfm2": ("lfm2", _LFM2 | {"conv_bias": True}),
    "lfm2-multimodal": ("lfm2_vl", _multimodal(_LFM2, _LFM2_VISION) | {"projector_hidden_size": 4}),
    "lfm2_moe": ("lfm2_moe", _LFM2_MOE),
    "lfm3": ("lfm3", _LFM3),
    "lfm3-multimodal": ("lfm3_vl", _multimodal(_BARE_LFM3, _LFM3_VISION) | {"projector_hidden_size": 4}),
    "granitemoehybrid": ("granitemoehybrid", _GRANITE4_HYBRID | {"position_embedding_type": "rope"}),
    "granitemoehybrid-mamba": ("granitemoehybrid", _GRANITE4_MAMBA),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*M-", "mlp_bias": True, "use_bias": True}),
    "nemotron_h-moe": ("nemotron_h", _NEMOTRON_MOE | {"tie_word_embeddings": False}),
    "ministral3": ("ministral3", _MINISTRAL3 | {"sliding_window": 170}),
    "mistral3-multimodal": ("mistral3", _multimodal(_MISTRAL_SMALL, _PIXTRAL)),
    "qwen3_next": ("qwen3_next", _QWEN3_NEXT),
    "qwen3_vl": ("qwen3_vl", _multimodal(_WIDE_HEADS | _M_ROPE, _QWEN3_VISION)),
    "qwen3_vl_moe": ("qwen3_vl_moe", _multimodal(_QWEN3_MOE | _M_ROPE, _QWEN3_VISION)),
    "muse_glimmer": ("muse_glimmer", _MUSE_WHOLE),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "glm4_moe_lite": ("glm4_moe_lite", _GLM),
}
# MXFP4 needs whole groups. As in the released models, an expert is as wide as the model.
CONFIGS[MXFP4] = "gpt_oss", _GPT_OSS | {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 4}
# Saved a second time as transformers holds them in memory, rather than in the layout that they were released in.
RESAVED = "granitemoe", "mixtral", "qwen3_moe", "gemma3-multimodal", "nemotron_h-moe", "qwen3_vl_moe"
SHORT = 60  # tokens, for which a long RoPE takes its short factors


def randomise(model):
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if name.endswith(("A_log", "dt_bias")):  # so that some heads remember for long
            weight.copy_(1.5 * noise - 1.5)
        elif weight.ndim == 1 or name.endswith("_bias"):
            weight.add_(0.25 * noise)
        elif any(table in name for table in ("embed_tokens", "model.embeddings", "wte", "wpe", "lm_head")):
            weight.copy_(0.3 * noise)
        else:
            weight.copy_(1.2 * noise / weight.shape[0 if ".c_" in name else -1] ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
        elif name.endswith(("expert_bias", "e_score_correction_bias")):
            buffer.normal_(0, 0.2)
    return model.to(torch.bfloat16)


def round_experts(folder):
    """To MXFP4, in the layout that gpt-oss was released in. Some groups are zeros, and some are tiny."""
    tensors, values = load_file(folder / "model.safetensors"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith("_proj")]:
        groups = tensors.pop(name).float().transpose(1, 2).unflatten(2, (-1, 32))
        exponents = groups.abs().amax(-1, keepdim=True).log2().floor() - 2
        codes = (groups.abs()[..., None] / 2 ** exponents[..., None] - values).abs().argmin(-1) + 8 * (groups < 0)
        codes[:, 5], exponents[:, 5], exponents[:, 8, 0] = 0, -127, -120
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).contiguous()
        tensors[f"{name}_scales"] = (exponents[..., 0] + 127).to(torch.uint8).contiguous()
    tensors["lm_head.weight"] *= (36 / 64) ** 0.5  # so that logits spread as in the other families, which are narrower
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"modules_to_not_convert": kept, "quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def transpose_stacks(folder):
    """Qwen3-VL's experts were released with a row for each input. transformers reads that layout, but saves another."""
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: stack.transpose(1, 2).contiguous() for name, stack in tensors.items() if name.endswith("_proj")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def with_int8_activations(model):
    """In its experts alone, which is what an MXFP4 matrix is multiplied with on a CPU."""

    def rounded(x):
        groups = x.unflatten(-1, (-1, 32))
        step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return ((groups / step).round() * step).flatten(-2)

    for experts in (layer.mlp.experts for layer in model.model.layers):
        experts.register_forward_pre_hook(lambda module, inputs: (rounded(inputs[0]), *inputs[1:]))
        experts._apply_gate = lambda x, gate=experts._apply_gate: rounded(gate(x))
    return model


def float16_kv():
    """Makes Gemma 4 round its keys and values as hotloop's KV cache does."""
    attend = modeling_gemma4.eager_attention_forward

    def rounded(module, query, key, value, *arguments, **options):
        return attend(module, query, key.half().float(), value.half().float(), *arguments, **options)

    return mock.patch.object(modeling_gemma4, "eager_attention_forward", rounded)


@torch.no_grad()
def main():
    root = HERE / "families"
    for name in sys.argv[1:] or CONFIGS:
        family, options = CONFIGS[name]
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **json.loads(json.dumps(options)))
        kind = AutoModelForImageTextToText if "text_config" in options else AutoModelForCausalLM
        model = randomise(kind.from_config(config))
        for folder in [root / name, root / f"{name}-resaved"][: 1 + (name in RESAVED)]:
            model.save_pretrained(folder, save_original_format=folder.name == name)
            (folder / "generation_config.json").unlink()
        if name == "qwen3_vl_moe":
            transpose_stacks(root / name)
        if name == MXFP4:
            round_experts(root / name)
            loaded = load(root / name, quantization_config=Mxfp4Config(dequantize=True)).float()
        else:
            loaded = load(root / name, AutoModelForCausalLM if family.startswith(("gemma", "qwen3_5")) else kind)
        outputs = {"long": logprobs(loaded, TOKENS)}
        if name == MXFP4:
            outputs["int8"] = logprobs(with_int8_activations(loaded), TOKENS)
        if name == "gemma4":
            with float16_kv():
                outputs["float16 KV"] = logprobs(loaded, TOKENS)
        if name == "phi3-long":
            outputs["short"] = logprobs(loaded, TOKENS[:SHORT])
        (root / name / "logprobs.json").write_text(json.dumps(outputs, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
