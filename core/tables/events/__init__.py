"""Tables with many rows an id, and their reduction to one as of a cut-off."""
