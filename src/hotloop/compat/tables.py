"""Joins the tables of vLLM's and llama-server's flags."""

from hotloop.compat import llama_server, vllm_engine, vllm_server
from hotloop.compat.rules import flags_of

VLLM = tuple(flags_of(*vllm_engine.ROWS, *vllm_server.ROWS))
LLAMA_SERVER = tuple(flags_of(*llama_server.ROWS))
