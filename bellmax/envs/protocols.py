"""The protocols under which Atari games are played."""

from bellmax.settings import Part, setting
from bellmax.spaces import limits

# The arguments that a game takes under a protocol, by ALE's names, with their defaults.
GAME_ARGUMENTS = {"mode": None, "difficulty": None, "obs_type": "grayscale"}


class Protocol(Part):
    """The rules and the preprocessing under which an Atari game is played.

    Observations are stacks of grey frames, `[frame_stack, frame_size, frame_size]`, and rewards are
    the game's raw points. Scores under different protocols are not comparable.
    """

    sticky_chance: float = setting(
        0.25, "Probability that a frame repeats the last action.", at_least=0, below=1
    )
    noop_max: int = setting(
        0,
        "A game starts with fewer random no-ops than this.",
        at_least=0,
        at_most=limits.LONGEST_WINDOW,
    )
    life_loss_terminal: bool = setting(
        False, "Treat a lost life as terminal for learning. The game and its score go on."
    )
    full_action_space: bool = setting(False, "Offer all 18 actions, not only the game's own.")
    frame_skip: int = setting(4, "Frames per step.", at_least=1, at_most=limits.LONGEST_WINDOW)
    frame_size: int = setting(
        84,
        "Height and width of a frame, in pixels.",
        at_least=16,
        at_most=limits.LONGEST_IMAGE_SIDE,
    )
    frame_stack: int = setting(
        4, "Frames in an observation.", at_least=1, at_most=limits.MOST_STACKED_FRAMES
    )
    episode_frames: int = setting(
        108_000,
        "Truncate a game after this many frames.",
        at_least=1,
        at_most=limits.LONGEST_PERIOD,
    )


class Sticky(Protocol, name="sticky"):
    """Sticky actions, with lost lives ignored: the default protocol.

    On each frame the emulator may repeat the previous action in place of the chosen one, so that an
    agent cannot succeed by memorising a sequence (Machado et al., 2018,
    https://arxiv.org/abs/1709.06009).
    """


class NoopStarts(Protocol, name="noop"):
    """The protocol of the DQN paper: random no-op starts, and no sticky actions.

    The game is deterministic after a random number of no-ops. A lost life is terminal for learning,
    but the game goes on and its whole score is reported (Mnih et al., 2015,
    https://www.nature.com/articles/nature14236).
    """

    sticky_chance: float = 0.0
    noop_max: int = 30
    life_loss_terminal: bool = True
