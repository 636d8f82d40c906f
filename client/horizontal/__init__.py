"""The client of the modes in which each holds different people and their labels."""
