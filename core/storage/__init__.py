"""What is kept on disk: state files, checkpoints, manifests and the names in a run's folder."""

from typing import Any

# Dicts with text keys and lists, nested freely, of tensors, arrays and JSON values.
State = dict[str, Any]
