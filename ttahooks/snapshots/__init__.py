"""Stand-alone copies of an adapted model, which run and export without the engine."""
