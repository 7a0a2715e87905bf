"""A package, so that the `examples` that a dependency of lmms-eval installs does not hide it."""
