"""The real models that embed, rerank and classify in the tests, with some texts for them."""

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REAL_EMBEDDERS = [EMBEDDER, "intfloat/e5-small-v2", "ibm-granite/granite-embedding-small-english-r2"]
REAL_EMBEDDERS += [f"sentence-transformers/{n}" for n in ("all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2")]

QUERY = "What is the capital of France?"
DOCUMENTS = ["The capital of Brazil is Brasilia.", "The capital of France is Paris.", "Horses and cows are animals."]
LONG = "one two three four five six " * 100  # Each word is a token, and neither model takes 600.
# Their lengths lie on both sides of a page of keys, and of the sizes at which a step changes its kernels.
TEXTS = ["", "Snow", *DOCUMENTS, "naïve 雪 🙂", *(" ".join(LONG.split()[:words]) for words in (29, 30, 31, 63, 130))]
# Rounding matters most in the shortest texts, where no other tokens average it out.
HARD_TEXTS = ["?", "!", "no", "🙂", "Der schnelle Fuchs", "今天天气很好", "def f(x): return x**2", *DOCUMENTS, LONG]
HARD_TEXTS += ["Fill <pad> with <pad> or [PAD] here"]  # MPNet gives these tokens no position.


def vectors(results):
    return [result.outputs.embedding for result in results]


def scores(results):
    return [result.outputs.score for result in results]
