"""Every limit on the size of an input. Exported policies include a copy of this file.

The limits lie above real uses, and refuse a mistake before it takes time or memory. The memory
check refuses smaller inputs that do not fit. docs/configuration.md lists them in this order.
"""

import decimal

from bellmax.errors import UserError

# Spaces.
MOST_FEATURES = 1 << 20  # In an observation, outside images. A category counts as one-hot.
MOST_OBSERVED_NUMBERS = 1 << 23  # In an observation, with its images.
MOST_FIELDS = 1_024
MOST_NESTING = 64
MOST_ACTION_DIMENSIONS = 32
MOST_LISTED_ACTIONS = 100_000  # Beyond this, scores and masks are for each dimension.
MOST_ACTIONS = 2**31 - 1  # An action is stored as one int32.
MOST_STACKED_FRAMES = 128
LONGEST_IMAGE_SIDE = 1_024

# Agents.
MOST_LAYERS = 128
MOST_UNITS = 65_536
MOST_QUANTILES = 2_048  # The loss compares each with each.
MOST_MEMBERS = 1_024
MOST_EPOCHS = 1_000
MOST_BUCKETS = 1 << 22
MOST_PROJECTIONS = 256

# Runs.
MOST_STEPS = 2_000_000_000  # Agents count steps in 32 bits.
LONGEST_PERIOD = 2**31 - 1
LONGEST_WINDOW = 10_000
MOST_ROWS = 1 << 20  # In one call of a compiled function.
MOST_STORED_STEPS = 2**40
MOST_EVALUATION_EPISODES = 1_000_000
MOST_PROCESSES = 4_096

# Studies.
MOST_SEEDS = 512  # Each holds a lock, and systems commonly allow 1,024 open files.
MOST_RUNS = 20_000
MOST_RESAMPLES = 1_000_000

# Logged data.
MOST_COLUMNS = 20_000
MOST_CATEGORIES = 20_000  # Over all columns.
MOST_LOGGED_ACTIONS = 10_000
LONGEST_HORIZON = 100_000


def require_within(count: int, limit: int, what: str, advice: str) -> None:
    """Raises UserError if `count` is over `limit`. `what` is a clause with `{}` for the count."""
    if count > limit:
        shown = f"{count:,}" if count < 10**15 else f"{decimal.Decimal(count):.1e}"
        raise UserError(f"{what.format(shown)}, and the limit is {limit:,}. {advice}")
