"""Turns the `speculative` option into a proposer of draft tokens: n-gram lookup, a draft model, or none."""

from dataclasses import replace

from hotloop.config import EngineOptions
from hotloop.core.errors import CheckpointError, InputError
from hotloop.device.device import Device
from hotloop.executor.executor import LocalExecutor
from hotloop.graph.cost import even_keys, weights_read
from hotloop.graph.program import Program
from hotloop.loader.checkpoint import Checkpoint, open_checkpoint
from hotloop.loader.compile import compile_model
from hotloop.loader.memory import announce_context, fit_memory
from hotloop.loader.resolve import resolve_config
from hotloop.loader.weights import check_weights_ahead
from hotloop.spec_decode.draft_model import DraftModel
from hotloop.spec_decode.ngram import NgramProposer
from hotloop.spec_decode.policy import Speculation
from hotloop.spec_decode.proposer import Proposer
from hotloop.tokenizer.tokenizer import Tokenizer

DRAFT_MAX_NUM_SEQS = 8  # with more sequences than this, a draft model would not pay


def open_speculation(
    options: EngineOptions, main: Checkpoint, tokenizer: Tokenizer, program: Program, device: Device
) -> Speculation | None:
    """Sets up speculative decoding for the main model, whose checkpoint, tokenizer and program are given."""
    if options.speculative == "none":
        return None
    proposer: Proposer = NgramProposer(remembers=options.enable_prefix_caching)
    if options.speculative != "ngram":
        proposer = _open_draft(options, main, tokenizer, program.capacity.context, device)
    return Speculation(proposer, even_keys(program), weights_read(program))


def _open_draft(
    options: EngineOptions, main: Checkpoint, tokenizer: Tokenizer, context: int, device: Device
) -> DraftModel:
    try:
        draft = open_checkpoint(options.speculative)
    except CheckpointError as error:
        raise CheckpointError(f"speculative must be none, ngram or a usable model: {error}") from error
    own = replace(options, quantization=options.quantization or "q8", max_num_seqs=DRAFT_MAX_NUM_SEQS)
    own = replace(own, tensor_parallel_size=1, context_parallel_size=1)  # it runs here, while the ranks sleep
    context = min(context, draft.context)
    config = resolve_config(draft, replace(own, max_model_len=context, kv_cache_tokens=2 * context))
    check_weights_ahead(draft, config.model)
    model, draft_tokenizer = compile_model(draft, config.model, device.properties.target), Tokenizer(draft.folder)
    ours, theirs = tokenizer.vocabulary(), draft_tokenizer.vocabulary()
    if sum(theirs.get(piece) == token for piece, token in ours.items()) < 0.99 * len(ours):  # added tokens may differ
        message = f"{draft.name} has another tokenizer than {main.name}, so it cannot be its draft model"
        raise InputError(message, "speculative")
    if LocalExecutor.obstacle(model, config, device):  # It takes the KV cache that fits, and proposes only within that.
        config = resolve_config(draft, replace(own, max_model_len=None, kv_cache_tokens=None))
    executor = LocalExecutor(model, config, device)
    capacity = fit_memory(model, config, executor.measure_memory())
    announce_context(config.scheduler, capacity)
    executor.load(capacity, draft_tokenizer)
    return DraftModel(executor.runner, main.vocabulary, config.cache.enable_prefix_caching)
