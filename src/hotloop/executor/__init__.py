"""Runs the steps that the scheduler plans, in this process or on worker processes."""
