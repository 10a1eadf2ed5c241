"""The flags of `bellmax data import`, which are also the keywords of `import_data`."""

from typing import Literal

from bellmax.envs.images import IMAGE_CHOICE_HELP, ImageChoice
from bellmax.settings import Settings, setting

Columns = str | list | None  # Names and patterns, in a list or separated by commas.


class FileOptions(Settings):
    """How a table's files are read. Whatever is None is detected."""

    separator: str | None = setting(None, "A text file's separator: one character, tab or space.")
    headerless: bool = setting(False, "The text file has no header. Its columns are c1, c2, ...")
    encoding: str | None = setting(None, "A text file's encoding; none detects it.")
    decimal: Literal["point", "comma"] | None = setting(None, "The decimal mark; none detects it.")
    sheet: str | None = setting(None, "A workbook's sheet; none takes the one with the columns.")
    files: str | None = setting(None, "Which of a folder's files to read, such as '*.csv'.")


class ImportOptions(FileOptions):
    """What each column holds, and what happens to rows that are not ordinary steps."""

    obs: Columns = setting(None, "The feature columns, such as 'age,f_*', or '*,-sold'.")
    action: Columns = setting(None, "The column or columns of the actions.")
    reward: str | None = setting(None, "The reward column, or arithmetic such as 'sales - cost'.")
    episode: Columns = setting(None, "The episode id's columns; none makes each row an episode.")
    step: Columns = setting(None, "The columns of numbers or times that order an episode's rows.")
    time: str | None = setting(None, "The column of each row's date or time.")
    cluster: Columns = setting(None, "The column of the randomised unit, such as a school or shop.")
    terminated: str | None = setting(None, "The column that flags the end of an episode.")
    truncated: str | None = setting(None, "The column that flags where an episode was cut off.")
    propensity: str | float | None = setting(
        None, "The probability of the logged action: a column, or a constant such as 0.25 or 1/3."
    )
    categorical: Columns = setting(None, "The columns whose numbers or dates are categories.")
    next_obs: Columns = setting(None, "The next observation's columns, in the order of --obs.")
    mask: Columns = setting(
        None, "The allowed actions: a column of lists such as call|email, or one flag per action."
    )
    proposed: Columns = setting(None, "A column of other actions, for `ope` to evaluate.")
    date_format: str | None = setting(None, "The dates' format for strptime, such as %d/%m/%Y.")

    # Where one of these is None, the rows that it is about stop the import.
    missing_id: Literal["drop"] | None = setting(
        None, "Drops the rows without an episode, step, time or cluster."
    )
    duplicates: Literal["drop"] | None = setting(None, "Drops exact copies of an episode's step.")
    missing_reward: Literal["zero", "drop"] | None = setting(None, "What an empty reward means.")
    missing_action: Literal["drop", "keep"] | None = setting(
        None, "What happens to a row without an action; keep makes it the action 'none'."
    )
    last_row: Literal["step", "state"] | None = setting(
        None,
        "How to use an unfinished episode's last row if its next observation is unknown: as a step "
        "that leaves the state unchanged, or only as a state to bootstrap from.",
    )
    reward_for: Literal["this", "previous"] | None = setting(
        None, "Whether a reward belongs to the action of its own row or of the row before."
    )
    gaps: Literal["split"] | None = setting(
        None, "Splits an episode where a next observation differs from the next row's observation."
    )

    check_propensities: bool = setting(True, "Refuses propensities that the actions contradict.")
    pictures: ImageChoice = setting("auto", IMAGE_CHOICE_HELP)
    share: float = setting(1.0, "The random share of the episodes to keep.", above=0, at_most=1)
