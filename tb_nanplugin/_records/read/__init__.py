"""Gets the verdict's records back, from the files or through TensorBoard."""
