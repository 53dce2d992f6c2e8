"""Measuring recipes on labelled streams."""
