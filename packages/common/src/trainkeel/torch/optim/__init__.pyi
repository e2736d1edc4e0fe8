from .optimizers import make_optimizer as make_optimizer
from .optimizers import set_learning_rate as set_learning_rate
from .schedules import cooldown_schedule as cooldown_schedule
from .schedules import cosine_schedule as cosine_schedule
from .schedules import linear_schedule as linear_schedule
