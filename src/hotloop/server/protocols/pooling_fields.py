"""The fields that vLLM, llama-server, OpenAI and Cohere define for embeddings, scores and classes, and a few of others.

A field that is in neither table is ignored. Each is listed with the values that ask for nothing, which always pass.
"""

from functools import cache

Neutral = dict[str, tuple[object, ...]]

# Each of these works on the routes whose body declares it, and is refused on the others.
HONOURED: Neutral = {
    **dict.fromkeys(["model", "priority", "truncate_prompt_tokens", "truncation_side", "dimensions"], ()),
    **dict.fromkeys(["use_activation", "normalize", "embd_normalize", "prompt_name", "instruction"], ()),
    **dict.fromkeys(["input", "content", "texts", "inputs", "query", "queries", "documents", "items"], ()),
    **dict.fromkeys(["text_1", "text_2", "data_1", "data_2", "input_type", "output_dimension", "max_tokens"], ()),
    **dict.fromkeys(["top_n", "max_tokens_per_doc"], (0,)),
    "encoding_format": ("float",),
    "embedding_types": (["float"],),
    "truncate": ("NONE", False),
    "return_documents": (False,),
    "rank_fields": ([],),
}
REFUSED: Neutral = {
    **dict.fromkeys(["messages", "chat_template", "max_chunks_per_doc", "relevant_spans", "task", "top_k"], ()),
    **dict.fromkeys(["input_ids", "prompt_embeds", "late_chunking_params", "normalized", "activation"], ()),
    **dict.fromkeys(["chat_template_kwargs", "images", "lora", "lora_path"], ({}, [], "")),
    **dict.fromkeys(["stream", "late_chunking", "raw_scores", "truncation"], (False,)),
    **dict.fromkeys(["add_special_tokens", "add_special"], (True,)),
    **dict.fromkeys(["embed_dtype", "output_dtype", "embedding_type"], ("float32", "float")),
    "padding": ("do_not_pad",),
    "endianness": ("native", "little"),
    "max_tokens_per_query": (0,),
}


@cache
def refused_on(declared: tuple[str, ...]) -> Neutral:
    """Returns what a route that declares these fields refuses."""
    return REFUSED | {name: neutral for name, neutral in HONOURED.items() if name not in declared}
