# Read by type checkers, and at run time by lazy_loader, which needs the imports to be relative.

from . import agents as agents
from . import envs as envs
from . import losses as losses
from . import networks as networks
from . import replay as replay
from . import settings as settings
from . import training as training
from .api import Policy as Policy
from .api import Run as Run
from .api import configure as configure
from .api import evaluate as evaluate
from .api import load as load
from .api import train as train
from .checking import check as check
from .datasets import Dataset as Dataset
from .errors import Interrupted as Interrupted
from .errors import RunError as RunError
from .errors import UserError as UserError
from .exporting import export as export
from .offline.evaluation import ope as ope
from .offline.importing import import_data as import_data
from .offline.importing.collecting import collect as collect
from .offline.importing.inspecting import inspect_data as inspect_data
from .offline.importing.inspecting import plot_data as plot_data
from .offline.predicting import predict as predict
from .offline.selection import select as select
from .policies.prediction import Prediction as Prediction
from .studies.reports.reporting import Report as Report
from .studies.reports.reporting import report as report
from .studies.sweeping import sweep as sweep
from .studies.tuning import tune as tune

__version__: str
