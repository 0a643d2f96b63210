"""Where the API key may come from."""

# A command that replaces another server's must not drop its key.
KEY_VARIABLES = "HOTLOOP_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"
