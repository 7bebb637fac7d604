"""`explain` and `compare`: what they measure, and their pages and terminal views."""
