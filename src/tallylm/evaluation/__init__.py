"""Measuring models on text, once for every kind."""
