"""From what a client gave for each image to a file that any engine can read.

It is imported by the first request that has an image, since Pillow and aiohttp would slow every start.
"""
