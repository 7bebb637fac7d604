"""Scoring and filtering whole corpora, as streams."""
