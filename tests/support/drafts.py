"""Makes an engine draft tokens whether or not that pays."""

from itertools import islice


def eager(engine):
    """Drafts as if that cost nothing, so that no test depends on a step's time. Returns the counts of drafts."""
    speculation = engine.core.scheduler.speculation

    def lengths(sequences, room):
        share = min(room // len(sequences), 6)
        counts = {
            s: len(list(islice(speculation.proposer.acceptance_rates(s), min(share, s.max_draft_tokens))))
            for s in sequences
        }
        return {sequence: count for sequence, count in counts.items() if count}

    speculation.lengths = lengths
    return engine.core.scheduler.totals[b""]
