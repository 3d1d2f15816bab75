"""What a record is, its versioned encoding, and the writers and readers. Imports nothing else of ours."""
