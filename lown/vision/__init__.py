"""Images and video: reading, tiling, encoding and pruning."""
