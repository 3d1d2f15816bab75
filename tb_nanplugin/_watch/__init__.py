"""The core in the training process. It decides every rule that adapters follow, and imports no framework."""
