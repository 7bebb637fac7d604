"""Text classifiers: our own, and those that fastText trained."""
