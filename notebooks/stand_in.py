"""Made-up customers that stand in for the offline notebook's download, where none can be made."""

import numpy as np
import pandas as pd


def customers_like_hillstroms(size=2_000):
    rng = np.random.default_rng(0)
    segment = rng.choice(["Mens E-Mail", "Womens E-Mail", "No E-Mail"], size)
    visit = 1 * (rng.random(size) < np.where(segment == "Mens E-Mail", 0.6, 0.2))
    features = {"recency": rng.integers(1, 13, size), "channel": rng.choice(["Web", "Phone"], size)}
    outcomes = {"visit": visit, "conversion": visit, "spend": 30.0 * visit}
    return pd.DataFrame(features | {"segment": segment} | outcomes)
