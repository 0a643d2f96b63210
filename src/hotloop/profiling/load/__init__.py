"""Load-tests a server that speaks OpenAI's API, for `hotloop bench --url`."""
