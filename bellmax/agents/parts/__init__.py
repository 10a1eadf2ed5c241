"""The families of parts that agents are put together from."""
