"""Makes prompts of a given length for a server whose tokenizer is unknown, such that no cache holds them."""

import random
from collections.abc import Callable

from hotloop.core.errors import HotloopError

# Nearly every tokenizer has one token for each of these words, so prompts of equal words have equal tokens.
_WORDS = """
    about after again air all also and answer any area around ask back because before begin best between big black book
    both boy but call can car case change child city close come could country day different does door down each early
    earth end even every eye face fact family far father feel few field find fire first food for form found four friend
    from game get girl give good great green group grow had hand hard has have head hear help here high home house how
    idea into just keep kind know land large last late learn leave left let life light like line list little live long
    look made make man many may mean might money more most mother move much music must name near need never new next
    night north not now number off often old once one only open order other our out over own page paper part people
    place plan plant play point power put question read real red right river road room run said same school sea second
    see set should show side small some song sound south stand start state still stop story study such sun table take
    talk tell than that the their them then there these they thing think this those three through time together too
    town tree try turn two under until use very voice walk want war watch water way week well went were what when where
    which while white who why will wind with without word work world would write year you young
""".split()  # noqa: SIM905
_FRESH_WORDS = 4  # Their first few words tell the prompts of all runs apart.
_SAMPLES = 8, 40  # the words of the prompts that are measured


class Prompts:
    """Random words. The seed decides all but the first few, or a second run would find the first one's in a cache."""

    def __init__(self, seed: int | None) -> None:
        self._seeded, self._fresh = random.Random(seed), random.SystemRandom()

    def make(self, words: int) -> str:
        fresh = self._fresh.choices(_WORDS, k=min(words, _FRESH_WORDS))
        return " ".join(fresh + self._seeded.choices(_WORDS, k=words - len(fresh)))

    def words_for(self, tokens: int, count_tokens: Callable[[str], int]) -> int:
        """Returns the words that make a prompt of that many tokens, with whatever the server's template adds."""
        few, many = _SAMPLES
        low, high = (count_tokens(self.make(words)) for words in _SAMPLES)
        if high <= low:
            raise HotloopError(
                f"the server counts {low} tokens in {few} words and {high} in {many}, so its usage is wrong"
            )
        return max(_FRESH_WORDS, few + round((tokens - low) * (many - few) / (high - low)))
