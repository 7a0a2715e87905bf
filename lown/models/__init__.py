"""The model families, and loading one from a checkpoint."""
