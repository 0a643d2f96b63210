"""A model as a graph of ops, the passes over it, and its lowering to a plan."""
