"""Explanations and comparisons, as pages and as text for a terminal."""
