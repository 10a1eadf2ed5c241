"""Parts that are written against the public API alone. The core does not know about them."""
