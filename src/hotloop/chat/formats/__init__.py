"""Implements the ways in which families of models write tool calls, with a module for each."""
