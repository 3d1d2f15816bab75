"""What the summary ops of all frameworks share: they have no watcher, and record into the user's own writer."""
