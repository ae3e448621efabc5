"""Writes GGUF files with the gguf package."""

import gguf
import numpy as np


def write_gguf(path, state, kind="F16", metadata=None):
    """Like stable-diffusion.cpp, it quantises only matrices whose rows are whole blocks."""
    kind, writer = gguf.GGMLQuantizationType[kind], gguf.GGUFWriter(path, "sd")
    for key, value in (metadata or {}).items():
        writer.add_array(key, value)
    for name, value in state.items():
        if value.ndim == 2 and value.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            writer.add_tensor(name, gguf.quantize(value.astype(np.float32), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, np.ascontiguousarray(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
