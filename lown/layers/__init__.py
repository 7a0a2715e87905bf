"""The language model: its layers, its attention and its FLOPs."""
