"""Turns a conversation into a prompt, and an answer into reasoning, text and tool calls."""
