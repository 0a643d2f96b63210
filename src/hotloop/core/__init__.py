"""Holds the errors, logging, file handling and other small tools that every layer uses."""
