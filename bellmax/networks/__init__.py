"""Flax Linen networks, and the settings that shape them."""

from bellmax.networks.inputs import Scaler, flat_features, unpack
from bellmax.networks.torsos import MLP, Auto, Grid, Impala, Nature, Small, Torso
from bellmax.networks.value import ValueNetwork

__all__ = [
    "MLP",
    "Auto",
    "Grid",
    "Impala",
    "Nature",
    "Scaler",
    "Small",
    "Torso",
    "ValueNetwork",
    "flat_features",
    "unpack",
]
