"""What a model's output is. Each kind has a file of its own, and a line in `kinds.py`."""
