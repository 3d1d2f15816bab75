"""What the stock scalars and histograms tell of a run that nothing watched."""
