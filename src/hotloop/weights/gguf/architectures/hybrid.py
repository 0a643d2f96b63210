"""Handles what the GGUF files of models with both attention and recurrent layers have in common."""

from dataclasses import replace

from hotloop.weights.gguf.architecture import Tensors
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import MAX_LAYERS, Named
from hotloop.weights.tensors import StoredTensor


def main_layers(keys: Keys, tensors: Tensors) -> tuple[int, int]:
    """Returns the number of the model's own layers, and of all blocks. It removes the tensors of those that draft."""
    blocks = keys.get_int("block_count", maximum=MAX_LAYERS)
    layers = blocks - (keys.int_if_set("nextn_predict_layers", maximum=blocks - 1) or 0)
    mtp_layers = tuple(f"blk.{index}." for index in range(layers, blocks))
    for name in [name for name in tensors if name.startswith(mtp_layers)]:
        del tensors[name]
    return layers, blocks


def layers_with(keys: Keys, name: str, blocks: int) -> tuple[list[bool], int]:
    """Reads a size that is 0 in some layers. Returns which layers have it, and the size, or 1 if none does."""
    sizes = keys.layer_ints(name, blocks, minimum=0)
    if len(set(sizes) - {0}) > 1:
        keys.fail(f"{name} differs by layer, which is not supported")
    return list(map(bool, sizes)), max(*sizes, 1)


def attending_layers(keys: Keys, blocks: int) -> tuple[list[bool], int]:
    """Returns which layers have attention, and their number of KV heads."""
    return layers_with(keys, "attention.head_count_kv", blocks)


def as_depthwise(name: str, tensor: StoredTensor) -> Named:
    """Gives a convolution's weight back the middle dimension of 1 that the converter drops."""
    return [(name, replace(tensor, shape=(tensor.shape[0], 1, *tensor.shape[1:])))]
