"""One copy of a Gymnasium environment: building it, trying it out, and reading what it gives."""
