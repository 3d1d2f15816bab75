"""Keeps what it takes to run a step again, and runs it op by op."""
