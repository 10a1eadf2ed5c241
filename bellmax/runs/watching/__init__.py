"""Who hears of a run as it goes, and what ends it early."""
