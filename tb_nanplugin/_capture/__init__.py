"""One adapter per framework, and the watcher that they share. Only the adapters import a framework."""
