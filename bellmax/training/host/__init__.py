"""The online and offline loops whose batches are sampled in Python. Start with `online.py`."""
