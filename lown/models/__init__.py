"""One bidirectional transformer, a thin file for each family, and what runs them."""
