"""The one decoding loop and its rules. Nothing here knows a model family."""
