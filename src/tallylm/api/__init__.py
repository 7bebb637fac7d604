"""What users call: `fit`, `load`, `mix`, and the `Model` that they return."""
