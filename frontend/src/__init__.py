"""The front end, shipped as it is written."""
