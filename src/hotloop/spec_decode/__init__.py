"""Speculative decoding: draft tokens ride along in a step, and count only if the model itself draws them."""
