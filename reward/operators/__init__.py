"""General kernels: PyTorch references as tasks, and the worker that judges kernels against them."""
