"""Replicas on Ray Serve, behind one front door. This needs the `ray` extra."""
