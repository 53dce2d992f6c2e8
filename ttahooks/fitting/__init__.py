"""Statistics of a model on its source data."""
