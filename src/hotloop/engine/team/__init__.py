"""Ranks as processes: the team that an engine leads, and the member that each of them runs."""
