"""Named lists of pieces."""
