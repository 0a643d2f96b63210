"""From requests to tokens: loading, scheduling, and the `LLM` that users hold."""
