"""Defines each family of models, in a file of its own, as a function from config.json to a graph."""
