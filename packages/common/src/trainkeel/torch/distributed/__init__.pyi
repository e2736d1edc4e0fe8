from .fsdp import outer_weights as outer_weights
from .gradients import used_on_any_rank as used_on_any_rank
