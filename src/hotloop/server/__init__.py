"""From request bodies to the engine's requests and back. Batch files use all of it but `http`."""
