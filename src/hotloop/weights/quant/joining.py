"""Replaces the pieces of each quantised matrix in a checkpoint by one tensor, under the name of its float weights."""

from collections.abc import Callable

from hotloop.core.errors import CheckpointError
from hotloop.weights.quant.encoded import EncodedTensor
from hotloop.weights.quant.mlx_layouts import stored_transposed
from hotloop.weights.quant.scheme import Scheme, Tensors
from hotloop.weights.rules import Named, transform
from hotloop.weights.tensors import StoredTensor

# hotloop quantises activations and the KV cache in its own way, so it has no use for a checkpoint's scales of them.
_ACTIVATIONS = "input", "output", "input_global", "activation", "q", "k", "v", "kv", "prob"
_UNUSED = tuple(f".{kind}_{what}" for kind in _ACTIVATIONS for what in ("scale", "zero_point"))
_UNUSED += "_proj_input_scale", "_proj_activation_scale", ".k_proj.k_bias", ".v_proj.v_bias"
# These families' floats have a row for each input, but a quantiser turns them into ordinary linear layers first.
_LINEARISED = {"gpt2": r"^(transformer\.)?h\..*\.c_\w+\.weight$", "gpt_oss": r"experts\.\d+\.\w+\.weight$"}


def join_matrices(tensors: Tensors, scheme: Scheme, is_unused: Callable[[str], bool]) -> dict[str, StoredTensor]:
    """Returns the joined matrices and the other tensors. A matrix that `is_unused` may be unreadable."""
    matrices: dict[str, EncodedTensor] = {}
    for tensor in tensors.values():
        if name := scheme.matrix_name(tensor):
            try:
                if name != tensor.name and name in tensors:
                    raise CheckpointError(f"the checkpoint has both {tensors[name]} and {tensor}")
                matrices[name] = scheme.join(name, tensors)
            except CheckpointError:
                if not is_unused(name):
                    raise
    taken = {piece.name for matrix in matrices.values() for piece in matrix.pieces if piece}
    others = {name: tensor for name, tensor in tensors.items() if name not in taken and not name.endswith(_UNUSED)}
    return others | matrices


def mark_linearised(tensors: dict[str, StoredTensor], family: str) -> dict[str, StoredTensor]:
    """Keeps a family from transposing the matrices that a quantiser has transposed already."""
    if family not in _LINEARISED:
        return tensors
    matrices: Named = [(name, tensor) for name, tensor in tensors.items() if isinstance(tensor, EncodedTensor)]
    return tensors | dict(transform(matrices, [stored_transposed(_LINEARISED[family])]))
