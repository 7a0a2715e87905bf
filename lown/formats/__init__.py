"""Answers in a given format: checking one, and compiling it into an automaton over tokens."""
