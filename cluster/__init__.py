"""The driver and the command line."""
