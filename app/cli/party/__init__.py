"""The commands of a partner."""
