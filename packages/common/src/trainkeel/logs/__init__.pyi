from .media import Histogram as Histogram
from .media import Image as Image
from .media import Video as Video
from .phases import phase as phase
from .progress import Progress as Progress
from .tensorboard import EventFile as EventFile
