"""Ids as text: several columns as one key, the rules that normalise it, and its shape."""
