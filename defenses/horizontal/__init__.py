"""Defenses for the modes splitfed and u-shaped. See docs/horizontal-defenses.md."""
