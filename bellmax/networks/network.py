"""One way to initialise and call any Flax module."""

from typing import Any, NamedTuple

from bellmax.networks.inputs import Scaler


class Weights(NamedTuple):
    """All that acting needs.

    Attributes:
      params: what the optimizer changes.
      scaler: the standardisation of the inputs, or None.
      collections: what the network itself changes in training, such as batch statistics, by the
        name of its Flax collection. None if there is nothing of the kind.
    """

    params: Any
    scaler: Scaler | None
    collections: Any = None
