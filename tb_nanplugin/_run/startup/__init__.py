"""The directory that goes on the program's PYTHONPATH."""
