"""What a picture that is only enlarged depends on."""

from sdnet.options import UPSCALE, Options

OF_UPSCALING = (
    *("mode", "init-img", "upscale-model", "upscale-repeats", "upscale-scale", "upscale-tile-size", "upscalers-dir"),
    *("type", "conv-direct", "place", "failover", "output", "disable-image-metadata", "vary", "seed", "models-dir"),
    "embed-inputs",
)


def relevant(options: Options) -> Options:
    """`--mode upscale` keeps only its own options. A job file's other defaults are for its other rows."""
    if options.mode != UPSCALE:
        return options
    return Options.from_dict({flag: value for flag, value in options.to_dict().items() if flag in OF_UPSCALING})
