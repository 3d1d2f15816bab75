"""What runs have in common, and where they part."""
