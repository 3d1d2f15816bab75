"""The summary op. It needs no watcher, and writes into the user's own summary writer."""
