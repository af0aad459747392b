"""Matches a loop nest with an intrinsic's meaning. The placed program's proof confirms it."""
