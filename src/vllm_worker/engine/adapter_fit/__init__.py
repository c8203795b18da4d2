"""Fits an adapter's tensors to the model that one rank has built."""
