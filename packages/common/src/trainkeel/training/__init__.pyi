from .loop import Trainer as Trainer
from .loop import fit as fit
from .process import WorkerLost as WorkerLost
from .process import wants_interruption as wants_interruption
from .run import refuse_busy as refuse_busy
from .workers import end_with_parent as end_with_parent
from .workers import kill_group as kill_group
from .workers import sharing_gpus as sharing_gpus
