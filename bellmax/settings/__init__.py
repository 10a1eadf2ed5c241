"""Frozen, validated settings, addressed by the dotted names that are also their flags."""

from bellmax.settings.base import Part, Settings, setting
from bellmax.settings.references import Ref
from bellmax.settings.tree import flatten, override
from bellmax.settings.values import Span
from bellmax.spaces.limits import MOST_QUANTILES, MOST_UNITS

__all__ = [
    "MOST_QUANTILES",
    "MOST_UNITS",
    "Part",
    "Ref",
    "Settings",
    "Span",
    "flatten",
    "override",
    "setting",
]
