"""Reduces each tensor on its device, and brings the results to the host."""
