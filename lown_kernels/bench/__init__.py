"""Times every op beside what a decoder would use in its place: `python -m lown_kernels.bench`."""
