"""From a run's records to its incidents, status, facts and advice."""
