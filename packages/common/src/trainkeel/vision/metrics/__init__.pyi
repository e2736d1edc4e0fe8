from .frechet import frechet_distance as frechet_distance
from .pixel_frechet import principal_distance as principal_distance
from .pixel_scores import pixel_features as pixel_features
from .pixel_scores import pixels_of as pixels_of
from .pixel_scores import real_features as real_features
from .pixel_scores import shrink as shrink
from .similarity import MAX_PSNR as MAX_PSNR
