"""A pool that trains nothing, but leaves in each run's folder what training would."""

import json
import math

from bellmax.storage.folder import RunFolder

EVALUATIONS = 5


class Killed(BaseException):
    """Stands for `kill -9`: nothing in Bellmax handles it."""


class FakePool:
    """Takes a run to its next evaluation whenever it is asked whether the run is done.

    Attributes:
      score: maps a run's settings and the fraction of it that is done to its return. Text is the
        error of a run that diverges, and None loses the run's process.
      evaluated: the folder and step count of each evaluation so far.
      evaluations_left: how many more evaluations there are before `Killed` is raised.
    """

    size = 1

    def __init__(self, score):
        self.score, self.evaluated, self.evaluations_left, self.running = score, [], math.inf, []

    def runs_per_gpu(self, runs):
        return 1

    def start(self, order):
        assert len(self.running) < self.size
        (order.out / "checkpoints").mkdir(parents=True, exist_ok=True)
        settings = order.settings | {"schedule_steps": order.settings.get("steps")}
        record = {"format_version": 1, "versions": {"bellmax": "1"}, "settings": settings}
        (order.out / "config.json").write_text(json.dumps(record))
        self.running.append(FakeRun(self, order))
        return self.running[-1]


class FakeRun:
    def __init__(self, pool, order):
        self.pool, self.order, self.failure = pool, order, None

    def is_done(self):
        pool, settings, folder = self.pool, self.order.settings, RunFolder(self.order.out)
        budget = settings.get("steps") or settings["updates"]
        steps = folder.logged_steps() + budget // EVALUATIONS
        score = pool.score(settings, steps / budget)
        pool.evaluated.append((self.order.out, steps))
        if score is None:
            self.failure = "The run's process was killed by signal 9."
            return True
        summary = {"status": "running", "steps": steps, "episodes": 1, "evaluation": None}
        if isinstance(score, str):
            self.failure = score
            summary |= {"status": "failed", "error": score}
        else:
            with folder.history.path.open("a") as file:
                print(json.dumps({"steps": steps, "eval/return": score}), file=file)
            if steps == budget:
                summary |= {"status": "finished", "evaluation": {"mean_return": score}}
        (folder.path / "summary.json").write_text(json.dumps(summary))
        pool.evaluations_left -= 1
        if pool.evaluations_left == 0:
            raise Killed
        return summary["status"] != "running"

    def error(self):
        self.kill()
        return self.failure

    def kill(self):
        self.pool.running.remove(self)
