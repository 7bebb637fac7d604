"""Models on PyTorch: `gpt` and `looped`, which are trained here, and those of Hugging Face."""
