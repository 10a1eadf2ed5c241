"""Flax networks, the settings that shape them, and `Network`, through which agents call them."""

from bellmax.networks.inputs import Scaler, flat_features, unpack
from bellmax.networks.network import Forward, Network
from bellmax.networks.torsos import MLP, Auto, Grid, Impala, Nature, Small, Torso
from bellmax.networks.value import ValueNetwork

__all__ = [
    "MLP",
    "Auto",
    "Forward",
    "Grid",
    "Impala",
    "Nature",
    "Network",
    "Scaler",
    "Small",
    "Torso",
    "ValueNetwork",
    "flat_features",
    "unpack",
]
