"""A pool that trains nothing, but leaves in each run's folder what training would."""

import json
from pathlib import Path

from bellmax.storage.folder import RunFolder
from bellmax.studies.pool import Pool

EVALUATIONS = 5


class Killed(BaseException):
    """Stands for `kill -9`: nothing in Bellmax handles it."""


class FakePool(Pool):
    """Each call of `ended` takes every run to its next evaluation.

    Attributes:
      score: from a run's settings and the share of it that is done to its return. Text is the
        error of a run that diverges, and None loses its process.
      evaluated: the folder and step count of each evaluation so far.
      polls_left: how many calls of `ended` there are before `Killed`.
    """

    size = 1

    def __init__(self):
        self.score, self.evaluated, self.polls_left, self.running = None, [], float("inf"), {}

    def count_sharers(self, orders):
        return 1

    def start(self, number, order):
        assert len(self.running) < self.size
        self.running[number] = order
        Path(order.out, "checkpoints").mkdir(parents=True, exist_ok=True)
        settings = order.settings | {"schedule_steps": order.settings["steps"]}
        record = {"format_version": 1, "versions": {"bellmax": "1"}, "settings": settings}
        Path(order.out, "config.json").write_text(json.dumps(record))

    def ended(self):
        results = {number: self.advance(order) for number, order in self.running.items()}
        self.polls_left -= 1
        if self.polls_left == 0:
            raise Killed
        found = {number: result for number, result in results.items() if result != "running"}
        for number in found:
            del self.running[number]
        return found

    def advance(self, order):
        budget, folder = order.settings["steps"], RunFolder(order.out)
        steps = folder.logged_steps() + budget // EVALUATIONS
        score = self.score(order.settings, steps / budget)
        self.evaluated.append((order.out, steps))
        if score is None:
            return "Its process was killed by signal 9."
        summary = {"status": "running", "steps": steps, "episodes": 1, "evaluation": None}
        if isinstance(score, str):
            summary |= {"status": "failed", "error": score}
        else:
            with folder.history.path.open("a") as file:
                print(json.dumps({"steps": steps, "eval/return": score}), file=file)
            if steps == budget:
                summary |= {"status": "finished", "evaluation": {"mean_return": score}}
        (folder.path / "summary.json").write_text(json.dumps(summary))
        return {"running": "running", "finished": None, "failed": score}[summary["status"]]

    def cancel(self, number):
        del self.running[number]

    def interrupt(self):
        pass

    def close(self):
        self.running.clear()
