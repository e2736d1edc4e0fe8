from .config import EIGHT_BIT as EIGHT_BIT
from .config import DataConfig as DataConfig
from .splits import data_identity as data_identity
from .splits import open_run_data as open_run_data
from .subsets import Subset as Subset
from .subsets import workers_for as workers_for
