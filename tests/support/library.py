"""Picture files with the metadata that sdnet and other tools write, for the library's tests."""

import zlib

from PIL import Image

from sdnet.pictures import Parameters, save_picture


def write(path, prompt="a red house", seed=1, model="demo", *, recorded=True, size=(8, 6)):
    """Its colour goes by the prompt and the seed. Without `recorded`, it is as A1111 saves it."""
    image = Image.new("RGB", size, zlib.crc32(ascii((prompt, seed)).encode()) >> 8)
    settings = {"Steps": 2, "Sampler": "Euler", "Seed": seed, "Size": "64x64", "Model": model}
    record = {"options": {"prompt": prompt, "seed": seed, "model": model}, "files": {}, "pictures": {}}
    parameters = Parameters(prompt, "", settings)
    return save_picture(image, path, overwrite=True, parameters=parameters, record=record if recorded else None)
