"""`explain`: the replay and the diagnosis for one call, with no logdir and no training."""
