"""The kernel families. Each module here describes the device template of the same name in `include/hgemm`."""
