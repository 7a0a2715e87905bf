"""The one decoding loop and its rules. Knows no model family."""
