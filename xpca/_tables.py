"""Summaries of a model for people to read."""
