"""`cb.profile`: the time of each dispatch, and where it came from."""
