from .config import EIGHT_BIT as EIGHT_BIT
from .config import DataConfig as DataConfig
from .image_set import source_rows as source_rows
from .splits import data_identity as data_identity
from .splits import open_run_data as open_run_data
from .subsets import Subset as Subset
from .subsets import workers_for as workers_for
from .tiles import TileCodec as TileCodec
