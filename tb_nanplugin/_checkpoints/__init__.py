"""Scans checkpoints for NaN and Inf. A format's library is imported only when a file of that format is read."""
