"""LOWN around a model that lown did not load: `lown.decode` and `lown.apply`."""
