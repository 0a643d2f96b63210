"""The first stage of start-up: finds a model's files, builds its graph, and checks its tensors against that graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hotloop.config import EngineOptions, ModelConfig
from hotloop.core.json_config import Folder, JsonConfig
from hotloop.graph.ops import Tensor, parameters
from hotloop.loader.overrides import Overlay, describe_overrides, overlaid
from hotloop.models.layers.model import untied
from hotloop.models.registry import build_model
from hotloop.weights.cache.fingerprint import model_fingerprint, sampled_fingerprint, with_overrides
from hotloop.weights.gguf.opening import open_gguf
from hotloop.weights.hub import resolve
from hotloop.weights.match import check_tensors
from hotloop.weights.rules import apply_rules
from hotloop.weights.safetensors import open_safetensors
from hotloop.weights.tensors import StoredTensor
from hotloop.weights.tying import has_own_head, tie


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's files, config and graph. It depends on no format and no device, and holds no weights."""

    name: str
    folder: Overlay  # with the config, the tokenizer and the chat template
    files: Sequence[Path]  # that hold the tensors
    tensors: Mapping[str, StoredTensor]
    logits: Tensor  # the graph's output
    context: int  # the most tokens that the model allows
    is_gguf: bool
    overrides: str  # what the options change about its answers

    @property
    def vocabulary(self) -> int:
        return self.logits.dim

    def fingerprint(self, config: ModelConfig) -> str:
        """Identifies the files' present content and the formats that they run in, wherever they are stored."""
        return with_overrides(model_fingerprint(self.folder.own, self.files, config.formats), self.overrides)

    def sampled_fingerprint(self, config: ModelConfig) -> str:
        """Returns the fingerprint that version 0.1.0 wrote in batch results."""
        return with_overrides(sampled_fingerprint(self.folder.own, self.files, config.formats), self.overrides)


def open_checkpoint(name: str, options: EngineOptions | None = None) -> Checkpoint:
    """Opens a folder, a GGUF file or a hub id. The weights of an unsupported model are not downloaded."""
    options = options or EngineOptions()
    path = resolve(name, lambda folder: build_model(JsonConfig.read(folder / "config.json")), options.revision)
    gguf = None if path.is_dir() else open_gguf(path)
    config = (gguf.folder if gguf else Folder(path)).document("config.json")
    model = build_model(config)
    folder, stored, files = gguf or open_safetensors(path)
    needed, tensors = parameters(model.logits), apply_rules(stored, model.rules)
    if has_own_head(tensors, needed):  # Like transformers, use a stored head that differs, whatever the config says.
        model = build_model(untied(config))
        needed = parameters(model.logits)
    tie(tensors, needed)
    check_tensors(needed, tensors, bool(gguf))
    overrides = describe_overrides(overlay := overlaid(folder, options), options)
    return Checkpoint(name, overlay, files, tensors, model.logits, model.context, bool(gguf), overrides)


def open_folder(path: Path) -> Folder:
    """Opens the config and tokenizer of a checkpoint's folder or GGUF file, for a process that needs no weights."""
    return Folder(path) if path.is_dir() else open_gguf(path).folder
