"""Turns steps into records, in bounded space."""
