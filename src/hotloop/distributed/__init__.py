"""Implements tensor, expert and context parallelism over symmetric memory, which every rank can read and write."""
