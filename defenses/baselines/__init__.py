"""The defenses that the SecureSplit paper compares itself with. See docs/baselines.md."""
