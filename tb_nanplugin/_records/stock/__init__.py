"""Reads the stock scalars and histograms of runs that nothing watched."""
