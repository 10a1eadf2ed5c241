"""The independent random streams that a learner derives from each key."""

import enum


class Stream(enum.IntEnum):
    """What to fold into a key for each purpose. Changing a number changes every seeded run."""

    ACTING = 1
    NOISE = 2
    AUGMENTATION = 3
    TRAINING = 4
    AUXILIARY = 5
    IMITATION = 6
    PRIORS = 8
    CRITIC = 9
