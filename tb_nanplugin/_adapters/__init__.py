"""One adapter for each framework. An adapter has mechanics and no policy: see `_watch/protocol.py`."""
