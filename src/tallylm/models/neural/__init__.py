"""Models on PyTorch: our own `gpt` and `looped`, and those of Hugging Face."""
