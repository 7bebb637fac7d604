"""The model kinds."""
