"""Other services' protocols, as translations to and from the engine's requests."""
