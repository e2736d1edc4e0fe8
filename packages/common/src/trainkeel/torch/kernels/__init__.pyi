from .attention_backend import attention as attention
from .cuda_graphs import Graphs as Graphs
from .matmul import Linear as Linear
from .matmul import linear as linear
from .matmul import outer_sum as outer_sum
from .matmul import with_fast_linears as with_fast_linears
from .rope import rotate as rotate
from .switch import use_fast_path as use_fast_path
