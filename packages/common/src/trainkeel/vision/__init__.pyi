from .data.config import DataConfig
from .data.display import image_grid, to_pixels
from .data.image_set import ImageSet
from .data.splits import ImageData, open_data, open_images
from .formats.image_file import read_image
from .metrics.frechet import Moments, frechet_distance
from .metrics.pixel_frechet import pixel_frechet_distance
from .metrics.similarity import psnr, ssim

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
