"""A models folder as A1111 lays it out, with the same bytes wherever it is written."""

import shutil

from sdnet.families import load_model
from sdnet.files.sources import DEMO_FOLDER
from support import small_models
from support.upscalers import write_upscaler


def write_models(folder):
    """The model dreamy, which is a copy of the demo, the LoRA ink, the textual inversion fog and the upscaler x2."""
    demo = load_model("demo")
    shutil.copytree(DEMO_FOLDER, folder / "Stable-diffusion/dreamy")
    small_models.write_lora(folder / "Lora/ink.safetensors", demo)
    small_models.write_embedding(folder / "embeddings/fog.safetensors", demo)
    (folder / "ESRGAN").mkdir()
    write_upscaler(folder / "ESRGAN/x2.safetensors", "compact", 2)
    return folder
