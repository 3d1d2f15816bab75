"""Capsules: a failing step's call and variables, in a `.npz` file that loads without pickle."""
