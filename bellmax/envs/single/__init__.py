"""One copy of a Gymnasium environment: building it, testing it, and checking what it returns."""
