"""Defines the record that describes a GGUF architecture, and applies one to a file's tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hotloop.core.errors import CheckpointError
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.gguf.splitting import Splitting
from hotloop.weights.rules import Rule, transform
from hotloop.weights.tensors import StoredTensor

Config = dict[str, Any]  # the fields of a config.json
Tensors = dict[str, StoredTensor]  # by name

EXPERT_PARTS = "gate", "up", "down"
OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAME = re.compile(
    r"blk\.(0|[1-9][0-9]*)\.((?:shortconv\.)?\w+)(?:\.(0|[1-9][0-9]*))?(?:\.(weight|bias|scale))?", re.ASCII
)


@dataclass(frozen=True)
class GgufArchitecture:
    """Says how to undo what llama.cpp's converter does to one architecture."""

    # Derives config.json from the metadata. It removes the tensors that become fields, or that the model does not use.
    config: Callable[[Keys, Tensors], Config]
    # Maps GGUF's names within a layer to transformers'. An ending such as `.weight` is kept, unless the key has it.
    names: Mapping[str, str]
    # Returns the rules that restore the original layout of the tensors. Their patterns see transformers' names.
    views: Callable[[Config], Sequence[Rule]]
    outer_names: Mapping[str, str] = field(default_factory=OUTER_NAMES.copy)  # for the tensors outside the layers
    layer_prefix: str = "model.layers"
    pre_tokenizers: Mapping[str, Splitting] = field(default_factory=dict)  # where `tokenizer.ggml.pre` is misleading
    is_encoder: bool = False  # whether its tokenizer frames texts as BERT's does, and has a mask token

    def present(self, tensors: Tensors, config: Config) -> Tensors:
        """Returns a file's tensors as transformers names them and lays them out. An unknown one is left as it is."""
        renamed = {old: self._rename(old) for old in tensors}
        known = transform([(new, tensors[old]) for old, new in renamed.items() if new], self.views(config))
        found = {old: tensors[old] for old, new in renamed.items() if not new}
        for name, tensor in known:
            if (other := found.setdefault(name, tensor)) is not tensor:
                raise CheckpointError(f"{tensor.path}: tensors {other.name} and {tensor.name} are both {name}")
        return found

    def _rename(self, name: str) -> str:
        """Returns transformers' name for a tensor, or an empty string if it has none."""
        if not (match := _LAYER_NAME.fullmatch(name)):
            stem, _, ending = name.rpartition(".")
            return f"{self.outer_names[stem]}.{ending}" if stem in self.outer_names else ""
        layer, part, expert, ending = match.groups()
        prefix = f"{self.layer_prefix}.{layer}"
        if expert:  # Old files have a tensor for each expert.
            is_known = ending and part in [f"ffn_{own}" for own in EXPERT_PARTS]
            return f"{prefix}.mlp.experts.{expert}.{part.removeprefix('ffn_')}_proj.{ending}" if is_known else ""
        if whole := self.names.get(f"{part}.{ending or ''}"):
            return f"{prefix}.{whole}"
        return f"{prefix}.{self.names[part]}.{ending}" if part in self.names and ending else ""
