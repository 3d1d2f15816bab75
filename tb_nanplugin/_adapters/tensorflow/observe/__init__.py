"""Finds a step's tensors and variables, and where the step begins and ends."""
