"""The server of the modes in which clients hold different people and their own labels."""
