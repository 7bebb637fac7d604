"""Five gates that watch generation, and step in on drift or loops. They do not measure truth.

They follow the Drunk Transformer note of the WFGY project.
"""
