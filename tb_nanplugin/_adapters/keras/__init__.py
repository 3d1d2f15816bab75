"""Keras: the callback, what its three backends share, and each backend's way into a step."""
