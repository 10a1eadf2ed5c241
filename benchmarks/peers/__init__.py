"""Scripts that import other libraries, each with the requirements of its own environment."""
