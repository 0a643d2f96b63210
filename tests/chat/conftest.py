from support.grammars import tokenizers  # noqa: F401
