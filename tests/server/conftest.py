from support.scripted import family  # noqa: F401
