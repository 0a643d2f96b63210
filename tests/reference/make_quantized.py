"""Has each quantisation library write tiny checkpoints into quantized/, with what it makes of them when it reads them.

Run `python tests/reference/make_quantized.py [NAME ...]` in the environment of make.py, with autoawq, gptqmodel,
compressed-tensors, nvidia-modelopt, mlx[cpu] and mlx-lm added. Releases of compressed-tensors from 0.21 on have no
act-order, so `ct-act-order` needs 0.12.

Beside each checkpoint, expected.json holds a sketch of every matrix as its library dequantises it, and float32
logprobs. Those are by mlx-lm for its own files, and else by transformers on the dequantised weights.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from make import HERE, logprobs
from make_families import randomise
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.insert(0, str(HERE.parent))
from support.quantized import TOKENS, VOCABULARY, sketch

_SHAPE = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "hidden_size": 64}
_SHAPE |= {"intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
_SHAPE |= {"max_position_embeddings": 512, "tie_word_embeddings": True, "head_dim": 32}
_EXPERTS = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA = {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 32}
_GEMMA4 = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "global_head_dim": 32}
_GEMMA4 |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
_FAMILIES = {
    "llama": _SHAPE | {"intermediate_size": 128},
    "qwen2": _SHAPE | {"intermediate_size": 128},
    "phi3": _SHAPE,
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 320, "n_ctx": 320}
    | {"bos_token_id": 1, "eos_token_id": 2},
    "qwen3_moe": _SHAPE | _EXPERTS,
    "qwen3_5_text": _SHAPE | _DELTA | {"intermediate_size": 32},
    "qwen3_5_moe_text": _SHAPE | _DELTA | _EXPERTS | {"moe_intermediate_size": 32},
    "gemma4_text": _SHAPE | _GEMMA4 | {"intermediate_size": 32},
    "gpt_oss": _SHAPE | _EXPERTS | {"intermediate_size": 32, "num_hidden_layers": 2, "tie_word_embeddings": False},
}


def write_floats(family, folder, dtype):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_FAMILIES[family]), dtype=torch.float32)
    randomise(model)
    model.to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def reference(folder):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain).eval(), TOKENS)


def by_layer(quantize, config, folder, file="config.json"):
    """Replaces each linear layer by the tensors that `quantize` returns, along with its dequantised weight."""
    floats, stored, sketches = load_file(folder / "model.safetensors"), {}, {}
    for name, weight in floats.items():
        is_linear = weight.ndim == 2 and any(part in name for part in ("_proj", ".c_")) and "in_proj_a" not in name
        if not is_linear or "in_proj_b" in name or not (made := quantize(name, weight.T if ".c_" in name else weight)):
            stored[name] = weight
            continue
        tensors, values = made
        stored |= {name.removesuffix("weight") + key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        sketches[name], floats[name] = sketch(values.float().numpy()), values.T if ".c_" in name else values
    save_file({name: own.float().contiguous() for name, own in floats.items()}, folder / "model.safetensors")
    expected = {"logprobs": reference(folder), "matrices": sketches}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    if file == "config.json":
        config = json.loads((folder / file).read_text()) | {"quantization_config": config}
    (folder / file).write_text(json.dumps(config, indent=1))
    return expected


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    layer.weight.copy_(weight)
    return layer


def groups_of(name, inputs, group, reorders):
    """Layers with the same input get the same order, as they do in a real run, except for v_proj and one expert."""
    ordered = torch.arange(inputs) // group
    seed = sum(name.replace("k_proj", "q_proj").replace("up_proj", "gate_proj").encode())
    shuffled = ordered[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    return (shuffled if reorders and "experts.1.down" not in name else ordered).int()


def gptq(folder, file="config.json", **config):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    whole = QuantizeConfig(**config)

    def quantize(name, weight):
        if whole.dynamic_get(module := name.removesuffix(".weight")) is False:
            return None
        fields = "bits", "group_size", "sym", "desc_act"
        own = {field: whole.dynamic_get(module, field, getattr(whole, field)) for field in fields}
        outputs, inputs = weight.shape
        g_idx = groups_of(name, inputs, inputs if own["group_size"] == -1 else own["group_size"], own["desc_act"])
        quantizer, rounded, scales, zeros = Quantizer(QuantizeConfig(**own)), weight.float(), [], []
        quantizer.configure(perchannel=True)
        for group in g_idx.unique():
            quantizer.find_params(rounded[:, g_idx == group], weight=True)
            rounded[:, g_idx == group] = quantizer.quantize(rounded[:, g_idx == group])
            scales.append(quantizer.scale)
            zeros.append(quantizer.zero)
        layer = TorchLinear(**own, in_features=inputs, out_features=outputs, bias=False, register_buffers=True)
        layer.pack_original(linear(rounded), torch.cat(scales, 1), torch.cat(zeros, 1), g_idx)
        if is_v1 := config.get("format", "gptq") == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, whole)
        tensors = {key: getattr(layer, key).clone() for key in ("qweight", "qzeros", "scales", "g_idx")}
        if is_v1:
            convert_gptq_v1_to_v2_format_module(layer, own["bits"], torch.int32)
        layer.scales = layer.scales.float()
        return tensors, layer.dequantize_weight().T

    return by_layer(quantize, whole.to_dict() | {"meta": {}}, folder, file)


def awq(folder, group):
    from types import SimpleNamespace

    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    def quantize(name, weight):
        options = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, weight)
        layer = WQLinear_GEMM.from_linear(linear(rounded), 4, group, False, scales.T.contiguous(), zeros.T.contiguous())
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T

    return by_layer(quantize, AwqConfig(q_group_size=group).to_transformers_dict(), folder)


def compressed(folder, **schemes):
    """Each keyword is a part of some layers' names, with their preset or their weights' arguments."""
    import compressed_tensors.quantization as q
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {}
    for part, (format, given) in schemes.items():
        targets = [f"re:.*{part}"]
        own = q.QuantizationScheme(targets=targets, weights=given) if isinstance(given, dict) else None
        groups[part] = own or q.preset_name_to_scheme(given, targets)
        groups[part].format = format

    def quantize(name, weight):
        scheme = next(scheme for part, scheme in groups.items() if part in name)
        args, (outputs, inputs), state = scheme.weights, weight.shape, {"weight": weight}
        height, width = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
        g_idx = groups_of(name, inputs, width, args.actorder == "group")
        blocks = weight[:, g_idx.argsort()].reshape(outputs // height, height, inputs // width, width)
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        state["weight_scale"] = scale.reshape(1) if args.strategy == "tensor" else scale
        state["weight_zero_point"] = zero.reshape(state["weight_scale"].shape)
        if args.actorder == "group":  # This is the interface of version 0.12.
            compressor = BaseCompressor.load_from_registry(scheme.format)
            tensors = compressor.compress_weight(weight, scale, args, zero, g_idx)
            tensors |= {"weight_scale": scale, "weight_g_idx": g_idx}
            return tensors, compressor.decompress_weight(tensors | {"weight_scale": scale.float()}, args)
        from compressed_tensors.compressors.nvfp4 import base as nvfp4

        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        tensors = compressor.compress(state, scheme)
        exact = {key: own.float() if own.dtype == weight.dtype else own for key, own in tensors.items()}
        if scheme.input_activations and not scheme.input_activations.dynamic:
            tensors["input_scale"] = torch.ones(1)
        with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", partial(nvfp4.unpack_fp4_from_uint8, dtype=F32)):
            return tensors, compressor.decompress(exact, scheme)["weight"]  # It would round to bfloat16.

    formats = {scheme.format for scheme in groups.values()}
    format = formats.pop() if len(formats) == 1 else "mixed-precision"
    config = q.QuantizationConfig(config_groups=groups, format=format, quantization_status="compressed")
    return by_layer(quantize, config.model_dump(mode="json"), folder)


def fp8(folder, block):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))

    def quantize(name, weight):
        made = Fp8Quantize(quantizer).convert({name: [weight]})
        quants, scales = made[name], made[f"{name}_scale_inv"]
        values = Fp8Dequantize(quantizer)._dequantize_one(quants, scales, torch.float32)
        return {"weight": quants, "weight_scale_inv": scales}, values

    return by_layer(quantize, quantizer.quantization_config.to_dict(), folder)


def modelopt(folder):
    """The experts are NVFP4 and attention is FP8, which only hf_quant_config.json says."""
    from modelopt.torch.export.quant_utils import process_layer_quant_config
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    layers = {}
    for name in load_file(folder / "model.safetensors"):
        if name.endswith("_proj.weight"):
            layers[name.replace("weight", "quantization")] = "nvfp4" if "experts" in name else "fp8"
            layers[name.replace("weight", "awq_block_size")] = 16 * ("experts" in name)

    def quantize(name, weight):
        if "experts" not in name:
            quants, scale = FP8QTensor.quantize(weight.float())
            tensors = {"weight_scale": scale, "input_scale": torch.ones(())}
            tensors |= {"k_scale": torch.ones(())} if "k_proj" in name else {}
            return tensors | {"weight": quants._quantized_data}, quants.dequantize(torch.float32, scale=scale)
        quants, scale, unit = NVFP4QTensor.quantize(weight.float(), 16)
        values = quants.dequantize(torch.float32, scale=scale, double_scale=unit, block_sizes={-1: 16})
        return {"weight": quants._quantized_data, "weight_scale": scale, "weight_scale_2": unit}, values

    config = {"producer": {"name": "modelopt"}, "quantization": process_layer_quant_config(layers)}
    return by_layer(quantize, config, folder, "hf_quant_config.json")


def mlx(folder, **layers):
    """mlx-lm converts the model. Each keyword is a part of some layers' names, with their mode, bits and group."""
    import mlx.core as mx
    import numpy as np
    from mlx_lm import utils

    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"]
    if family.startswith("qwen3_5"):  # mlx-lm knows these by the name of the multimodal model.
        config["full_attention_interval"] = 2
        config = {"model_type": family.removesuffix("_text"), "text_config": config, "tie_word_embeddings": True}
        tensors = load_file(folder / "model.safetensors")
        for layer in range(2 * ("moe" in family)):  # It also wants the experts stacked, as they were released.
            stem = f"model.layers.{layer}.mlp.experts"
            if f"{stem}.0.up_proj.weight" in tensors:
                gate, up, down = (
                    torch.stack([tensors.pop(f"{stem}.{n}.{name}_proj.weight") for n in range(3)])
                    for name in ("gate", "up", "down")
                )
                tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
        save_file(tensors, folder / "model.safetensors")
    if family == "gpt2":
        tensors = load_file(folder / "model.safetensors")
        save_file(
            {name.removeprefix("transformer."): own for name, own in tensors.items()}, folder / "model.safetensors"
        )
    if family == "gpt_oss":  # It takes experts only as they were released: with a row for each output.
        tensors = load_file(folder / "model.safetensors")
        turned = {
            f"{name}.weight": tensors.pop(name).mT.contiguous() for name in list(tensors) if name.endswith("proj")
        }
        save_file(tensors | turned, folder / "model.safetensors")
        config["rope_scaling"] = config.pop("rope_parameters") | {"truncate": True}  # as mlx-lm always does
    config.setdefault(
        "rope_theta", (config.get("rope_parameters") or config.get("rope_scaling") or {}).get("rope_theta")
    )
    config |= {"global_head_dim": 32} if family == "gemma4_text" else {}
    (folder / "config.json").write_text(json.dumps(config))
    model, config = utils.load_model(folder)

    def setting(path, _):
        found = next((own for part, own in layers.items() if part in path), None)
        return dict(zip(("mode", "bits", "group_size"), found, strict=True)) if found else True

    model, config = utils.quantize_model(model, config, 32, 4, quant_predicate=setting)
    mx.eval(model.parameters())
    (folder / "model.safetensors").unlink()
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    (folder / "model.safetensors.index.json").unlink()
    model, _ = utils.load_model(folder)
    model.set_dtype(mx.float32)
    sketches = {}
    for path, layer in model.named_modules():
        if "scales" in layer:
            options = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode, "dtype": mx.float32}
            values = np.array(mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **options))
            sketches[f"{path}.weight"] = sketch(values.reshape(-1, values.shape[-1]))
    logits = torch.tensor(np.array(model(mx.array([TOKENS]))))[0, :-1].log_softmax(-1)
    return {
        "logprobs": [round(own, 4) for own in logits[range(len(logits)), TOKENS[1:]].tolist()],
        "matrices": sketches,
    }


def _packed(bits, group=None, **others):
    strategy = "group" if group else "channel"
    return "pack-quantized", {"num_bits": bits, "group_size": group, "strategy": strategy, **others}


_DYNAMIC = {
    r"+:.*q_proj": {"bits": 8, "group_size": -1},
    r"+:.*o_proj": {"bits": 2},
    r"+:.*(gate|up)_proj": {"bits": 3, "group_size": 64},
    r"+:.*down_proj": {"bits": 8, "group_size": 32},
    r"-:.*v_proj": {},
}
_CT_INTEGERS = {"q_proj": _packed(4), "k_proj": _packed(8), "v_proj": _packed(3, 32, symmetric=False)}
_CT_INTEGERS |= {"o_proj": ("int-quantized", "W8A8"), "down_proj": _packed(4, 64, symmetric=False)}
_CT_INTEGERS |= {"gate_proj": ("int-quantized", {"symmetric": False, "strategy": "tensor"}), "up_proj": _packed(4, 32)}
_BLOCKS = {"type": "float", "strategy": "block", "block_structure": [16, 32]}
_CT_FLOATS = {"q_proj": ("float-quantized", "FP8"), "k_proj": ("float-quantized", "FP8_DYNAMIC")}
_CT_FLOATS |= {"v_proj": ("float-quantized", _BLOCKS), "o_proj": ("mxfp8-quantized", "MXFP8A16")}
_CT_FLOATS |= {"down_proj": ("mxfp4-pack-quantized", "MXFP4A16"), "mlp": ("nvfp4-pack-quantized", "NVFP4A16")}
_MLX_BITS = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "embed": 6, "down_proj": 8}
_MLX_MIXED = {part: ("affine", bits, 64) for part, bits in _MLX_BITS.items()}
_MLX_MIXED |= {"o_proj": ("mxfp8", 8, 32), "gate_proj": ("nvfp4", 4, 16), "up_proj": ("mxfp4", 4, 32)}
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
CHECKPOINTS = {
    "awq": ("qwen2", F16, partial(awq, group=64)),
    "awq-phi3": ("phi3", F16, partial(awq, group=32)),
    "gptq": ("qwen3_5_text", F16, partial(gptq, bits=4, group_size=32, sym=True, desc_act=False)),
    "gptq-dynamic": ("llama", F16, partial(gptq, group_size=32, sym=False, desc_act=True, dynamic=_DYNAMIC)),
    "gptq-act-order": ("qwen3_moe", F16, partial(gptq, group_size=32, sym=False, desc_act=True, format="gptq_v2")),
    "gptq-gpt2": ("gpt2", F16, partial(gptq, file="quantize_config.json", group_size=128, sym=False, desc_act=False)),
    "ct-integers": ("llama", BF16, partial(compressed, **_CT_INTEGERS)),
    "ct-floats": ("llama", BF16, partial(compressed, **_CT_FLOATS)),
    "ct-act-order": ("phi3", BF16, partial(compressed, proj=_packed(4, 32, actorder="group"))),
    "fp8": ("phi3", BF16, partial(fp8, block=(32, 32))),
    "modelopt": ("qwen3_moe", BF16, modelopt),
    "mlx": ("llama", F16, partial(mlx, **_MLX_MIXED)),
    "mlx-qwen3_5_moe": ("qwen3_5_moe_text", BF16, mlx),
    "mlx-gemma4": ("gemma4_text", BF16, mlx),
    "mlx-gpt_oss": ("gpt_oss", BF16, partial(mlx, experts=("mxfp4", 4, 32))),
    "mlx-gpt2": ("gpt2", F16, mlx),
}


def write(name):
    family, dtype, quantize = CHECKPOINTS[name]
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        write_floats(family, folder := Path(scratch), dtype)
        (folder / "expected.json").write_text(json.dumps(quantize(folder)))
        shutil.copytree(folder, HERE / "quantized" / name, dirs_exist_ok=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in CHECKPOINTS if name != "ct-act-order"]:
        write(name)
