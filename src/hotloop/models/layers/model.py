"""What a family builds from a config."""

from dataclasses import dataclass, replace

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, logits
from hotloop.graph.ops import Tensor
from hotloop.weights.rules import MAX_LAYERS, Rule, drop, rename

_OTHER_SENSES = (
    "visual",
    "vision_tower",
    "audio_tower",
    "multi_modal_projector",
    "vision_embedder",
    "embed_vision",
    "embed_audio",
)
TEXT_ALONE = (
    drop(rf"^(model\.)?({'|'.join(_OTHER_SENSES)})\."),
    rename(r"^language_model\.|(?<=^model\.)language_model\.", ""),
)


@dataclass(frozen=True)
class Model:
    logits: Tensor
    context: int
    rules: tuple[Rule, ...] = (drop(r"rotary_emb\.inv_freq$"),)  # from the checkpoint's tensors to the graph's

    def with_weight_rules(self, *rules: Rule) -> "Model":
        """With those rules before its own."""
        return replace(self, rules=rules + self.rules)


def untied(config: JsonConfig) -> JsonConfig:
    """The config of the same model with an output matrix of its own."""
    text = config.get_object("text_config").replace(tie_word_embeddings=False)
    return config.replace(tie_word_embeddings=False, text_config=text.values)


def read_layers(config: JsonConfig, name: str = "num_hidden_layers") -> range:
    return range(config.get_int(name, most=MAX_LAYERS))


def predict(x: Tensor, embedding: Weights, config: JsonConfig, keep_float: bool = False) -> Tensor:
    tied = config.get_bool("tie_word_embeddings", False)
    return logits(x, embedding if tied else Weights("lm_head"), config.get_int("vocab_size"), keep_float)
