"""Bringing an environment back to the state of a snapshot, by repeating its resets and actions."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from bellmax.envs.base import Snapshot
from bellmax.envs.single.history import History
from bellmax.envs.single.player import Player
from bellmax.errors import RunError

# If the episodes of this many steps repeat without the ones before them, those are not needed.
_RECENT_STEPS = 1_000
_MOST_SECONDS = 600  # For replaying whole histories. A run that is often stopped must still finish.
_NOTICE_SECONDS = 10


def restore(player: Player, snapshot: Snapshot, rebuild: Callable[[], Player], copies: int) -> bool:
    """Recreates a snapshot's state. If it cannot, starts the next episode and returns False.

    Args:
      player: the environment.
      snapshot: what `Player.snapshot` returned.
      rebuild: replaces the environment with one that has played nothing, and returns its player.
      copies: how many environments are restored one after another.
    """
    history = History.of(snapshot)
    recent, is_new = history.count_covering(_RECENT_STEPS), player.is_new
    has_caught_up = _catch_up(player, snapshot, recent, copies)
    if not has_caught_up and len(history) and (recent < len(history) or not is_new):
        player = rebuild()
        has_caught_up = _catch_up(player, snapshot, len(history), copies)
    if not has_caught_up:
        player.start(snapshot["episode"] + 1)
        return False
    player.history = history
    with contextlib.suppress(RunError):  # A changed environment may reject the actions.
        if not _replay(player, snapshot["actions"].tolist()):
            now = player.position()
            if all(now[key] == snapshot[key] for key in ("score", "obs_crc")):
                return True
    player.next_episode()
    return False


def _catch_up(player: Player, snapshot: Snapshot, count: int, copies: int) -> bool:
    """Replays `count` finished episodes and starts the snapshot's. Returns whether they matched."""
    history, episode = History.of(snapshot), snapshot["episode"] - count
    started, steps, is_timed = time.monotonic(), 0, False
    with contextlib.suppress(RunError):
        if snapshot.get("carried"):
            player.load_carried(snapshot["carried"])
        if episode != history.first:
            player.reset(episode, continues=True)
        elif episode or not player.is_new or snapshot.get("carried"):
            player.start(episode)
        for number, (actions, checksum) in enumerate(history.latest(count), 1):
            _replay(player, actions)
            if player.checksum() != checksum:
                return False
            player.next_episode()
            steps += len(actions)
            if steps > _RECENT_STEPS and number < count == len(history) and not is_timed:
                seconds = (time.monotonic() - started) * copies * history.steps / steps
                if not (is_timed := _is_worth_waiting(seconds, player.index)):
                    return False
        return True
    return False


def _is_worth_waiting(seconds: float, index: int) -> bool:
    """Decides whether to replay whole histories, and explains a wait or a refusal once."""
    if seconds > _NOTICE_SECONDS and index == 0:
        logging.getLogger("bellmax").warning(
            "The environment's episodes depend on earlier ones, and replaying them all takes "
            "about %d seconds%s. To resume exactly and at once, give it state_dict and "
            "load_state_dict methods.",
            seconds,
            ", which is too long" if seconds > _MOST_SECONDS else "",
        )
    return seconds <= _MOST_SECONDS


def _replay(player: Player, actions: Sequence[int]) -> bool:
    """Takes the actions until they run out or the episode ends. Returns whether it has ended."""
    return any(any(player.step(action)[1:]) for action in actions)
