"""From what a client gave for each image to a file that any engine can read."""

from tokenway.gateway.core.images.loading import load_images
from tokenway.gateway.core.images.placing import place_images, with_notes

__all__ = ["load_images", "place_images", "with_notes"]
