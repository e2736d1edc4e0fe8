"""FID, precision, recall and the Inception Score of samples against a reference. This folder needs torch.

`inputs` opens what the user named, `feature_networks` turns its images into features, `extraction` sums those up as
`FeatureStatistics`, and `comparison` scores one set of statistics against another. `Scorer` ties the steps together.
"""

from trainkeel.vision.fidelity.comparison import compare as compare
from trainkeel.vision.fidelity.feature_networks import INCEPTION as INCEPTION
from trainkeel.vision.fidelity.feature_networks import INCEPTIONS as INCEPTIONS
from trainkeel.vision.fidelity.feature_networks import FeatureNetwork as FeatureNetwork
from trainkeel.vision.fidelity.feature_networks import network_name as network_name
from trainkeel.vision.fidelity.feature_networks import to_uint8 as to_uint8
from trainkeel.vision.fidelity.inputs import open_pair as open_pair
from trainkeel.vision.fidelity.scorer import Scorer
from trainkeel.vision.fidelity.scorer import cached_statistics as cached_statistics
from trainkeel.vision.fidelity.statistics import FeatureStatistics as FeatureStatistics
from trainkeel.vision.fidelity.statistics import FeatureStatistics as Side  # This is its public name.
from trainkeel.vision.fidelity.statistics import write_statistics as write_statistics

# The public names. The others above are for the packages of this repository.
__all__ = ["Scorer", "Side"]
