"""What runs inside the GPU worker process. Importing these modules needs CuPy."""
