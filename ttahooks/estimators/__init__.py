"""Statistics of a stream, as functions of tensors and numbers. They run no model and take no decision."""
