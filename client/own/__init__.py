"""A party's own PyTorch module, as its bottom or as the learner of its score, and its own data."""
