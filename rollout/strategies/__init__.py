"""Ways to find a kernel for a shape without training."""
