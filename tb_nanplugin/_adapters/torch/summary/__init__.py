"""PyTorch's `SummaryWriter`, with histograms that survive NaN and Inf."""
