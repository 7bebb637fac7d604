"""Files: safe writes, the model file and plots."""
