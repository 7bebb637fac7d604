"""What every PyTorch model shares: where it runs, and both paths of the interface."""
