from .config import DataConfig
from .data import ImageData, open_data, open_images
from .decode import read_image
from .display import image_grid, to_pixels
from .frechet import Moments, frechet_distance
from .image_set import ImageSet
from .pixel_frechet import pixel_frechet_distance
from .similarity import psnr, ssim

__all__ = [
    "DataConfig",
    "ImageData",
    "ImageSet",
    "Moments",
    "frechet_distance",
    "image_grid",
    "open_data",
    "open_images",
    "pixel_frechet_distance",
    "psnr",
    "read_image",
    "ssim",
    "to_pixels",
]
