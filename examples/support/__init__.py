"""What the example scripts share: models and data from the command line, and stand-ins for when none are given."""
