"""From what a client gave for each image to a file that any engine can read.

`loading` is imported by the first request that has an image, since Pillow and aiohttp would slow every start.
"""

from tokenway.gateway.core.images.placing import place_images, with_notes

__all__ = ["place_images", "with_notes"]
