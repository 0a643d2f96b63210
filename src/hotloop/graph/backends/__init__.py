"""Holds one module for each kind of device, which defines its `BACKEND` record."""
