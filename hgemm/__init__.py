"""Half-precision matrix multiply kernels: families, schedules, compiler and launcher."""
