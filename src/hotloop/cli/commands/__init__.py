"""One module for each command, with its flags in `add_arguments(parser)` and its entry point in `main(flags)`."""
