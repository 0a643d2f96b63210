"""Reads and writes OpenAI's batch files, which have a request or an answer on each line."""
