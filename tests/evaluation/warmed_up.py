"""Importing this makes every import that loading a model makes."""

import lown

lown.load("demo", "cpu")
