"""bsuite's 20 experiments without MNIST."""
