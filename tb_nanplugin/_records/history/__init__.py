"""Magnitudes and kinds over the steps: the bulk records behind the heat map."""
