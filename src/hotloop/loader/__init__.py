"""The stages of start-up: open a checkpoint, resolve the options, compile the model, size memory, load weights."""
