from .frechet import frechet_distance as frechet_distance
from .pixel_frechet import principal_distance as principal_distance
from .similarity import MAX_PSNR as MAX_PSNR
