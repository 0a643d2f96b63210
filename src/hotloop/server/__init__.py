"""The HTTP server, with OpenAI's, Anthropic's and vLLM's APIs. `hotloop batch` uses its protocols without HTTP."""
