"""Attaches the hooks, runs the stages and undoes every change. It knows no particular piece."""
