"""From records to origin, status, forecast and wording. No files, no frameworks."""
