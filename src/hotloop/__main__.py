"""Lets `python -m hotloop` stand for the `hotloop` command."""

from hotloop.cli import main

main()
