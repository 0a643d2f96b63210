"""OpenAI's batch files: a request per line in, and an answer per line out."""
