"""Serves several replicas of a model behind one router. Ray places them, so this needs the `ray` extra."""
