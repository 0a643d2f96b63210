"""From the `speculative` option to a drafter."""

from dataclasses import replace

from hotloop.core.errors import CheckpointError, InputError
from hotloop.device.device import Device
from hotloop.graph.cost import even_keys, weights_read
from hotloop.graph.program import Program
from hotloop.loader.checkpoint import Checkpoint
from hotloop.spec_decode.draft_model import DraftModel
from hotloop.spec_decode.ngram import NgramProposer
from hotloop.spec_decode.policy import Speculation
from hotloop.tokenizer.tokenizer import Tokenizer

DRAFT_MAX_NUM_SEQS = 8  # with more sequences than this, a draft model would not pay


def open_speculation(main: Checkpoint, tokenizer: Tokenizer, program: Program, device: Device) -> Speculation | None:
    if main.options.speculative == "none":
        return None
    proposer = (
        NgramProposer() if main.options.speculative == "ngram" else _open_draft_model(main, tokenizer, program, device)
    )
    return Speculation(proposer, even_keys(program), weights_read(program))


def _open_draft_model(main: Checkpoint, tokenizer: Tokenizer, program: Program, device: Device) -> DraftModel:
    options = main.options
    own = replace(
        options, quantization=options.quantization or "q8", max_num_seqs=DRAFT_MAX_NUM_SEQS, max_model_len=None
    )
    own = replace(own, tensor_parallel_size=1, context_parallel_size=1)  # it runs here, while the ranks sleep
    try:
        draft = Checkpoint(options.speculative, own, is_draft=True)
    except CheckpointError as error:
        raise CheckpointError(f"speculative must be none, ngram or a usable model: {error}") from error
    own_tokenizer = Tokenizer(draft.folder)
    ours, theirs = tokenizer.vocabulary(), own_tokenizer.vocabulary()
    if sum(theirs.get(piece) == token for piece, token in ours.items()) < 0.99 * len(ours):  # added tokens may differ
        raise InputError(
            f"{draft.name} has another tokenizer than {main.name}, so it cannot guess for it", "speculative"
        )
    context = min(program.capacity.context, draft.context)
    draft.options = replace(own, max_model_len=context, kv_cache_tokens=2 * context)
    if draft.obstacle(device):  # It takes what KV fits, and guesses only within that.
        draft.options = replace(own, kv_cache_tokens=None)
    return DraftModel(draft.start(device, own_tokenizer)[0], main.vocabulary, options.enable_prefix_caching)
