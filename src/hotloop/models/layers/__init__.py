"""Defines the layers that model families are built from."""
