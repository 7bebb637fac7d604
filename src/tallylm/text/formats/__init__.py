"""Reading and writing records, in every format."""
