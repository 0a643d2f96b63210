"""From the `speculative` option to a drafter."""

from dataclasses import replace

from hotloop.core.errors import InputError
from hotloop.device.device import Device
from hotloop.engine.drafts.lookup import Lookup
from hotloop.engine.drafts.model import DraftModel
from hotloop.engine.drafts.policy import Speculation
from hotloop.engine.loader import Checkpoint
from hotloop.text.tokenizer import Tokenizer

DRAFT_SEATS = 8  # with more sequences than this, a draft model would not pay


def open_speculation(main: Checkpoint, tokenizer: Tokenizer, device: Device, context: int) -> Speculation | None:
    options = main.options
    if options.speculative == "none":
        return None
    if options.speculative == "ngram":
        return Speculation(Lookup())
    own = replace(options, quantization=main.quantization, max_num_seqs=DRAFT_SEATS, max_model_len=None)
    draft = Checkpoint(options.speculative, own)
    own_tokenizer = Tokenizer(draft.folder)
    ours, theirs = tokenizer.vocabulary(), own_tokenizer.vocabulary()
    if sum(theirs.get(piece) == token for piece, token in ours.items()) < 0.99 * len(ours):  # added tokens may differ
        raise InputError(
            f"{draft.name} has another tokenizer than {main.name}, so it cannot guess for it", "speculative"
        )
    context = min(context, draft.context)
    draft.options = replace(own, max_model_len=context, kv_cache_tokens=2 * context)
    runner, _ = draft.start(device, own_tokenizer)
    return Speculation(DraftModel(runner, main.vocabulary, options.enable_prefix_caching))
