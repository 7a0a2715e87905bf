"""The tokenizer, and chat messages as token ids."""
