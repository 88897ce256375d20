# The public names. `__init__.py` reads this file, and imports each name when it is first used.

from .data.reading import read as read
from .dispatch.dynamic_kernel import DynamicKernel as DynamicKernel
from .dispatch.variants import Variants as Variants
from .errors import DatasetError as DatasetError
from .errors import DeviceError as DeviceError
from .errors import ModelError as ModelError
from .errors import TaskError as TaskError
from .errors import TuningError as TuningError
from .graphs.modules import extract_tasks as extract_tasks
from .integrations.torch_compile import compile_summary as compile_summary
from .kernels.parameters import InOut as InOut
from .kernels.parameters import Output as Output
from .latency.prediction import predict_latency as predict_latency
from .models.features import plan_features as plan_features
from .models.interface import CostModel as CostModel
from .models.interface import RankingModel as RankingModel
from .models.novelty import FarFromTraining as FarFromTraining
from .models.registry import load_model as load_model
from .programs.custom import CustomKernel as CustomKernel
from .search.ask_tell import Search as Search
from .search.ask_tell import constrained_space as constrained_space
from .search.result import TuneResult as TuneResult
from .search.tuning import tune as tune
from .search.tuning import tune_network as tune_network
from .tasks.expressions import expression as expression
from .tasks.names import task as task
