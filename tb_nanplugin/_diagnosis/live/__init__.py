"""Tells harmful from harmless in the training process, as the steps come."""
