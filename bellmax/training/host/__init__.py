"""The loops whose batches come from the host: online and offline."""
