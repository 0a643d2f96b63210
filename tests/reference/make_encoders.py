"""Has sentence-transformers write tiny random embedders, rerankers and classifiers, and their outputs, into encoders/.

Run it in the environment of make.py, with sentence-transformers: `python tests/reference/make_encoders.py [NAME ...]`.
"""

import json
import shutil
import string
import sys
import tempfile

import torch
from make import HERE
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    pipeline,
)

sys.path.insert(0, str(HERE.parent))
from support.encoders import QUERY, TEXTS

SPECIALS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
PIECES = [*SPECIALS.values(), "yes", "no", *string.ascii_lowercase, *" .,:?\n"]
# These are what a tokenizer puts around a text, and around a pair.
BERT = "<s> $A </s>", "<s> $A </s> $B:1 </s>:1"
ROBERTA = "<s> $A </s>", "<s> $A </s> </s> $B </s>"
ONE_SEGMENT = "<s> $A </s>", "<s> $A </s> $B </s>"
BARE, ENDED, PADDED = ("$A", "$A $B"), ("$A </s>", "$A $B </s>"), ("$A <pad>", "$A $B <pad>")
RERANKER_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>\n{% endfor %}<s>answer:"
)
PROMPTS = {"query": "search for: ", "document": "a passage: "}

# No width is a multiple of a group or a panel, and the longest text is far longer than any window.
WIDTH = 36
_TOKENS = {"vocab_size": len(PIECES), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_SHAPE = _TOKENS | {"hidden_size": WIDTH, "intermediate_size": 21, "num_hidden_layers": 2, "num_attention_heads": 3}
_SHAPE |= {"max_position_embeddings": 330}
_ROBERTA = _SHAPE | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
_DISTILBERT = _TOKENS | {"dim": WIDTH, "hidden_dim": 21, "n_layers": 2, "n_heads": 3, "max_position_embeddings": 330}
_MODERNBERT = _SHAPE | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 10}
_MODERNBERT |= {"global_rope_theta": 900.0, "local_rope_theta": 50.0, "cls_token_id": 0, "sep_token_id": 2}
_BIASED = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
_DECODER = _SHAPE | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 20, "tie_word_embeddings": True}
_GEMMA = _DECODER | {"use_bidirectional_attention": True, "sliding_window": 12, "sliding_window_pattern": 2}
_GEMMA |= {"query_pre_attn_scalar": 11, "rope_theta": 9000.0, "rope_local_base_freq": 50.0}
_ONE, _THREE = {"num_labels": 1}, {"id2label": {0: "bad", 1: "fair", 2: "good"}}


def randomise(model):
    """Weights are rounded to bfloat16, in which the transformer is saved."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if weight.ndim == 1:
            weight.add_(0.25 * noise)
        elif "relative_attention_bias" in name:
            weight.copy_(1.5 * noise)
        else:
            weight.copy_(0.3 * noise if "embed" in name else 1.2 * noise / weight.shape[1] ** 0.5)
        weight.copy_(weight.bfloat16())
    return model


def write_transformer(folder, kind, family, options, frames, template=None, **saving):
    """The tokenizer has a token for each letter, and for yes and no."""
    letters = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(PIECES)}, "<unk>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split(Regex(r"yes|no|[\s\S]"), "isolated"), decoders.Fuse()
    letters.post_processor = processors.TemplateProcessing(*frames, [(own, n) for n, own in enumerate(PIECES[:3])])
    inputs = ["input_ids", *["token_type_ids"] * (frames == BERT), "attention_mask"]
    settings = {"model_input_names": inputs, "model_max_length": 328, "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=letters, **SPECIALS, **settings).save_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder)(TEXTS[0]).input_ids == letters.encode(TEXTS[0]).ids
    config = AutoConfig.for_model(family, **json.loads(json.dumps(options)))
    randomise(kind.from_config(config)).bfloat16().save_pretrained(folder, **saving)


def save(model, folder):
    model[0].bfloat16()
    model.save_pretrained(str(folder), create_model_card=False)


FLOAT32 = {"model_kwargs": {"dtype": torch.float32, "attn_implementation": "eager"}}


def vectors(folder, **options):
    model = SentenceTransformer(str(folder), **FLOAT32)
    outputs = {"embed": model.encode(TEXTS, **options)}
    if model.prompts.get("query"):
        outputs["embed as query"] = model.encode(TEXTS, prompt_name="query")
        outputs["score"] = model.similarity(model.encode_query([QUERY]), model.encode_document(TEXTS))[0]
    return outputs


def embedder(folder, family, options, frames, pooling, *modules, include_prompt=True, **settings):
    with tempfile.TemporaryDirectory() as base:
        write_transformer(base, AutoModel, family, options, frames)
        modules = Transformer(base), Pooling(WIDTH, pooling, include_prompt), *map(randomise, modules)
        save(SentenceTransformer(modules=list(modules), **settings), folder)
    return vectors(folder)


def pretrained(folder, family, options, frames):
    """This has the head of its pretraining, and no files of sentence-transformers."""
    write_transformer(folder, AutoModelForMaskedLM, family, options, frames)
    return vectors(folder, normalize_embeddings=True)


def reranker(folder, family, options, frames, *modules, task="sequence-classification", template=None, **settings):
    kinds = {"text-generation": AutoModelForCausalLM, "feature-extraction": AutoModel}
    with tempfile.TemporaryDirectory() as base:
        write_transformer(base, kinds.get(task, AutoModelForSequenceClassification), family, options, frames, template)
        modules = Transformer(base, transformer_task=task), *map(randomise, modules)
        save(CrossEncoder(modules=list(modules), **settings), folder)
    return {"score": CrossEncoder(str(folder), **FLOAT32).predict([(QUERY, text) for text in TEXTS])}


def classifier(folder, family, options, frames, **saving):
    write_transformer(folder, AutoModelForSequenceClassification, family, options, frames, **saving)
    found = pipeline("text-classification", str(folder), dtype=torch.float32, top_k=None)
    by_label = [{own["label"]: own["score"] for own in scores} for scores in found(TEXTS)]
    return {
        "classify": torch.tensor([[own[name] for name in found.model.config.id2label.values()] for own in by_label])
    }


def _dense(inputs, outputs, activation=None, **options):
    return Dense(inputs, outputs, activation_function=activation, **options)


_ASKING = {"task": "text-generation", "template": RERANKER_TEMPLATE}
_INSTRUCTED = {"prompts": {"query": "judge it."}, "default_prompt_name": "query"}
MODELS = {
    "bert": lambda f: embedder(f, "bert", _SHAPE, BERT, "mean", Normalize(), prompts=PROMPTS),
    "bert-modes": lambda f: embedder(
        f, "bert", _SHAPE, BERT, Pooling.POOLING_MODES, include_prompt=False, prompts=PROMPTS
    ),
    "bert-dense": lambda f: embedder(
        f, "bert", _SHAPE | {"hidden_act": "relu"}, BERT, "cls", Dense(WIDTH, 19), LayerNorm(19), truncate_dim=11
    ),
    "bert-reranker": lambda f: reranker(f, "bert", _SHAPE | _ONE, BERT),
    "bert-classifier": lambda f: classifier(f, "bert", _SHAPE | _THREE, BERT),
    "roberta": lambda f: pretrained(f, "roberta", _ROBERTA, ROBERTA),
    "xlm-roberta": lambda f: embedder(
        f, "xlm-roberta", _ROBERTA, ROBERTA, "cls", prompts=PROMPTS, default_prompt_name="document"
    ),
    "xlm-roberta-reranker": lambda f: reranker(
        f, "xlm-roberta", _ROBERTA | _ONE, ROBERTA, activation_fn=torch.nn.Identity()
    ),
    "distilbert": lambda f: embedder(f, "distilbert", _DISTILBERT, ONE_SEGMENT, "max"),
    "distilbert-classifier": lambda f: classifier(
        f, "distilbert", _DISTILBERT | _THREE | {"problem_type": "multi_label_classification"}, ONE_SEGMENT
    ),
    "mpnet": lambda f: embedder(f, "mpnet", _SHAPE, ROBERTA, ("max", "mean")),
    "mpnet-reranker": lambda f: reranker(f, "mpnet", _SHAPE | _ONE, ROBERTA),
    "nomic_bert": lambda f: embedder(f, "nomic_bert", _SHAPE, BERT, "mean"),
    "nomic_bert-classifier": lambda f: classifier(f, "nomic_bert", _SHAPE | _THREE, BERT, save_original_format=False),
    "modernbert": lambda f: pretrained(f, "modernbert", _MODERNBERT, ONE_SEGMENT),
    "modernbert-classifier": lambda f: classifier(
        f, "modernbert", _MODERNBERT | _THREE | _BIASED | {"classifier_pooling": "mean"}, ONE_SEGMENT
    ),
    "modernbert-reranker": lambda f: reranker(
        *(f, "modernbert", _MODERNBERT, ONE_SEGMENT, Pooling(WIDTH, "cls"), _dense(WIDTH, 19, torch.nn.GELU())),
        *(LayerNorm(19), _dense(19, 1, module_output_name="scores")),
        task="feature-extraction",
    ),
    "qwen3": lambda f: embedder(f, "qwen3", _DECODER, ENDED, "lasttoken", Normalize(), prompts=PROMPTS),
    "qwen3-reranker": lambda f: reranker(f, "qwen3", _DECODER, BARE, LogitScore(4, 5), **_ASKING, **_INSTRUCTED),
    "qwen3-untied-reranker": lambda f: reranker(
        f, "qwen3", _DECODER | {"tie_word_embeddings": False}, BARE, LogitScore(4), **_ASKING
    ),
    "qwen3-classifier": lambda f: classifier(f, "qwen3", _DECODER | _THREE, PADDED),
    "gemma3": lambda f: embedder(
        *(f, "gemma3_text", _GEMMA, ONE_SEGMENT, "mean"),
        *(_dense(WIDTH, 45, bias=False), _dense(45, 19, bias=False), Normalize()),
        prompts=PROMPTS,
    ),
}


@torch.no_grad()
def main():
    for name in sys.argv[1:] or MODELS:
        shutil.rmtree(folder := HERE / "encoders" / name, ignore_errors=True)
        torch.manual_seed(0)
        outputs = {key: torch.as_tensor(own).double().round(decimals=5) for key, own in MODELS[name](folder).items()}
        (folder / "generation_config.json").unlink(missing_ok=True)
        text = json.dumps({key: own.tolist() for key, own in outputs.items()}, separators=(",", ":"))
        (folder / "outputs.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
