"""Gets records into event files, on a disk or in a store."""
