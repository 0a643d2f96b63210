"""What a family builds from a config."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hotloop.core.json_config import Document
from hotloop.graph.functions import Weights, logits
from hotloop.graph.ops import Tensor
from hotloop.weights.rules import MOST_LAYERS, Rule, drop, rename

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

    def stored(self, *rules: Rule) -> "Model":
        """With those rules before its own."""
        return replace(self, rules=rules + self.rules)


def text_of(build: Callable[[Document], Model], tied: bool) -> Callable[[Document], Model]:
    """For a multimodal checkpoint. `tied` is the family's default."""

    def build_text(config: Document) -> Model:
        text = config.section("text_config").over(tie_word_embeddings=config.flag("tie_word_embeddings", tied))
        return build(text).stored(*TEXT_ALONE)

    return build_text


def untied(config: Document) -> Document:
    """The config of the same model with an output matrix of its own."""
    text = config.section("text_config").but(tie_word_embeddings=False)
    return config.but(tie_word_embeddings=False, text_config=text.values)


def read_layers(config: Document, name: str = "num_hidden_layers") -> range:
    return range(config.count(name, most=MOST_LAYERS))


def predict(x: Tensor, embedding: Weights, config: Document, delicate: bool = False) -> Tensor:
    tied = config.flag("tie_word_embeddings", False)
    return logits(x, embedding if tied else Weights("lm_head"), config.count("vocab_size"), delicate)
