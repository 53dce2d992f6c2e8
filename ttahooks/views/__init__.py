"""Altered copies of a batch, and the average of what a network predicts for them."""
