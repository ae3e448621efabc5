"""Model files of any size with random weights, whose bytes are made as they are read, and the catalogue made of them.

A matrix repeats some valid random blocks, from a place of its own, so that no two tensors have the same hash.
"""

import bisect
import hashlib
import io
import json
import math
import shutil
import tempfile
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import gguf
import numpy as np

from sdnet.catalogue.quant_names import quant_in
from sdnet.families import families
from sdnet.families.binding import squeezed, synthetic_weights
from sdnet.families.dit import encoder
from sdnet.families.dit.model import Dit
from sdnet.families.vae import published_flux2
from sdnet.files.addresses import HubReference
from sdnet.lookup.catalogue import entry_named
from sdnet.networks.qwen3 import Qwen3
from sdnet_proto.quants import QUANTS, dequantise, random_blocks

GGUF_TYPES = ("BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K")
_POOL_BLOCKS = 8191
_OVERLAP_BLOCKS = 128  # between the starts of two tensors that overlap
_VOCABULARY = 151936
# The name that safetensors gives each 8-bit type, and the deviation of its values before their scale.
_EIGHT_BIT = {"f8e4m3": ("F8_E4M3", 64.0), "i8": ("I8", 32.0)}
# A family is recognised by the published name of one layer, and takes sdnet's own names for the rest.
_TELLING_LAYERS = {
    "klein": "double_stream_modulation_img.lin",
    "flux3": "early_stream_modulations.txt.lin",
    "krea2": "txtfusion.projector",
    "anima": "llm_adapter.out_proj",
}


@cache
def _pool(dtype, exponent):
    """Random blocks, one in each row, whose values have a deviation of about 2 ** exponent."""
    rng = np.random.default_rng(0)
    if dtype in _EIGHT_BIT:
        codes = np.array([code for code in range(256) if code % 128 != 127], np.uint8)  # the others are FP8's NaN
        levels = dequantise(codes, dtype).ravel()
        order = np.argsort(levels)
        boundaries = (levels[order][1:] + levels[order][:-1]) / 2
        values = rng.standard_normal((_POOL_BLOCKS, 32)) * _EIGHT_BIT[dtype][1]
        return codes[order][np.searchsorted(boundaries, values)]
    if dtype not in QUANTS:
        values = rng.standard_normal((_POOL_BLOCKS, 32), np.float32) * np.float32(2.0**exponent)
        halves = (values.view(np.uint32) >> 16).astype("<u2") if dtype == "bf16" else values.astype("<f2")
        return halves.view(np.uint8)
    quant = QUANTS[dtype]
    blocks = np.concatenate([random_blocks(dtype, seed)[0] for seed in range(40)]).reshape(-1, quant.nbytes)
    blocks = blocks[:_POOL_BLOCKS]
    factor = 2.0**exponent / dequantise(blocks, dtype).std()
    for offset, value in quant.halves.items():
        blocks[:, offset : offset + 2] = np.array([value * factor], "<f2").view(np.uint8)
    return blocks


class _Tensor:
    def __init__(self, name, shape, dtype, seed):
        self.name, self.shape = name, shape
        self._seed = zlib.crc32(f"{seed} {name}".encode())
        is_matrix = len(shape) == 2 and shape[1] % QUANTS.get(dtype, QUANTS["q8_0"]).values == 0
        self.dtype = dtype if is_matrix else "f16"
        quant = QUANTS.get(self.dtype)
        self.size = math.prod(shape) // quant.values * quant.nbytes if quant else 2 * math.prod(shape)

    @property
    def pool(self):
        """The arguments of `_pool`, or None for a gain or a bias."""
        if len(squeezed(self.shape)) <= 1:
            return None
        return self.dtype, -round(math.log2(math.prod(self.shape[1:])) / 2)

    def pattern(self):
        """The bytes that are repeated. The first few blocks tell it from a tensor that starts at the same place."""
        rng = np.random.default_rng(self._seed)
        if self.pool is None:
            centre = 0 if self.name.endswith(("bias", "mean")) else 1
            return (centre + 0.05 * rng.standard_normal(self.size // 2)).astype("<f2").tobytes()
        pool = _pool(*self.pool)
        return np.concatenate([pool[rng.integers(len(pool), size=4)], pool[4:]]).tobytes()


class _Scale:
    """The scale beside an 8-bit matrix, as ComfyUI stores it: one for FP8, and one for each row of int8."""

    dtype = "f32"
    pool = None

    def __init__(self, matrix):
        self.name = f"{matrix.name}_scale"
        self.shape = (matrix.shape[0], 1) if matrix.dtype == "i8" else ()
        self.size = 4 * math.prod(self.shape)
        self._value = matrix.shape[1] ** -0.5 / _EIGHT_BIT[matrix.dtype][1]

    def pattern(self):
        return np.full(self.shape, self._value, "<f4").tobytes()


class MadeUpFile:
    """`LocalHub` serves it like a file. `shapes` has each tensor's, and `name` gives the container and the type.

    `types` gives some tensors another type, by their names.
    """

    def __init__(self, name, shapes, architecture="sd", quant="", seed="", types=None):
        dtype = (quant or quant_in(name) or "F16").lower().removesuffix("_m")
        tensors = [_Tensor(each, shape, (types or {}).get(each, dtype), seed) for each, shape in shapes.items()]
        tensors += [_Scale(tensor) for tensor in tensors if tensor.dtype in _EIGHT_BIT]
        is_gguf = name.endswith(".gguf")
        self._header_of = partial(_gguf_header, architecture=architecture) if is_gguf else _safetensors_header
        advances = {tensor: _aligned(tensor.size) if is_gguf else tensor.size for tensor in tensors}
        self._header = self._header_of(advances)
        self._tensors, self._starts, self.size = tensors, [], len(self._header)
        for advance in advances.values():
            self._starts.append(self.size)
            self.size += advance

    @cached_property
    def sha256(self):
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def open(self):
        return io.BufferedReader(_Reader(self))

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.open() as file, path.open("wb") as saved:
            shutil.copyfileobj(file, saved, 1 << 22)
        return path

    def save_overlapping(self, path):
        """Write a file that is little larger than its largest tensors, which sdnet reads and most other tools refuse.

        Matrices of one type and deviation start at different places in one stretch of random blocks. So they all
        differ, and take as much memory on a device as those of an ordinary file.
        """
        groups = defaultdict(list)
        for tensor in self._tensors:
            groups[tensor.pool].append(tensor)
        rng = np.random.default_rng(zlib.crc32(self._header))
        vectors = groups.pop(None, [])
        advances = {tensor: _aligned(tensor.size) for tensor in vectors}
        stretches = [tensor.pattern().ljust(advances[tensor], b"\0") for tensor in vectors]
        for arguments, matrices in groups.items():
            pool = _pool(*arguments)
            shift = _OVERLAP_BLOCKS * pool.shape[1]
            shifts_in_largest = math.ceil(max(matrix.size for matrix in matrices) / shift)
            advances |= dict.fromkeys(matrices, shift) | {matrices[-1]: shift * shifts_in_largest}
            blocks = _OVERLAP_BLOCKS * (len(matrices) - 1 + shifts_in_largest)
            stretches.append(pool.take(rng.integers(len(pool), size=blocks), axis=0))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as saved:
            saved.writelines([self._header_of(advances), *stretches])
        return path

    def piece(self, offset, pattern_of):
        """Some of the bytes from this offset on."""
        if offset < len(self._header):
            return self._header[offset:]
        index = bisect.bisect_right(self._starts, offset) - 1
        tensor, inside = self._tensors[index], offset - self._starts[index]
        if inside >= tensor.size:
            return bytes(_aligned(inside) - inside if offset < self.size else 0)
        pattern = pattern_of(tensor)
        return memoryview(pattern)[inside % len(pattern) :][: tensor.size - inside]


class _Reader(io.RawIOBase):
    def __init__(self, file):
        self._file, self._position, self._latest = file, 0, (None, b"")

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, offset, whence=io.SEEK_SET):
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer):
        piece = self._file.piece(self._position, self._pattern_of)[: len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _pattern_of(self, tensor):
        if self._latest[0] is not tensor:
            self._latest = tensor, tensor.pattern()
        return self._latest[1]


def _aligned(size):
    return -(-size // 32) * 32


def _gguf_header(advances, architecture):
    """`advances` has the tensors, each with the bytes from its start to that of the next."""
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "header"), architecture)
        for tensor, advance in advances.items():
            kind = gguf.GGMLQuantizationType[tensor.dtype.upper()]
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float16), advance, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = Path(folder, "header").read_bytes()
    return header.ljust(_aligned(len(header)), b"\0")


def _safetensors_header(advances):
    entries, start = {}, 0
    for tensor, advance in advances.items():
        dtype = _EIGHT_BIT[tensor.dtype][0] if tensor.dtype in _EIGHT_BIT else tensor.dtype.upper()
        entries[tensor.name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, start + tensor.size]}
        start += advance
    text = json.dumps(entries).encode()
    text = text.ljust(_aligned(len(text) + 8) - 8)
    return len(text).to_bytes(8, "little") + text


def _shapes(build):
    """Linear layers are matrices, as in files, and convolutions keep their four axes."""
    shapes = {name: weight.shape for name, weight in synthetic_weights(build).items()}
    return {name: shape[:2] if shape[2:] == (1, 1) and min(shape[:2]) > 1 else shape for name, shape in shapes.items()}


def family_of(name):
    return next(family for family in families() if name in family.synthetic_names)


def join_layer(shapes, family, layer, role="weight"):
    """Put a published layer in the place of the layers of sdnet whose rows it holds."""
    pieces = [shapes.pop(f"{piece}.weight") for piece in family.model.aliases.pieces(layer)]
    shapes[f"{layer}.{role}"] = (sum(shape[0] for shape in pieces), *pieces[0][1:])


def denoiser_shapes(name, **changes):
    """`name` is a transformer's, such as klein, and `changes` are to its published configuration."""
    family = family_of(name)
    config = replace(family.published[name], **changes)
    shapes = _shapes(lambda weights: family.build(Dit(config, weights)))
    if name in _TELLING_LAYERS:
        join_layer(shapes, family, _TELLING_LAYERS[name])
    if name == "anima":  # the coordinator looks these up, so no graph asks for them
        shapes["adapter.embed.weight"] = (32128, config.adapter.width)
    return shapes


def encoder_shapes(config):
    def build(weights):
        return encoder.text_graph(Qwen3(config, weights), (config.layers,), 1, 1, 0)

    shapes = {name.replace(".q_norm", ".self_attn.q_norm"): shape for name, shape in _shapes(build).items()}
    return shapes | {encoder.TABLE: (_VOCABULARY, config.width), "norm.weight": (config.width,)}


def flux2_vae_shapes(autoencoder=None):
    shapes = {
        name: weight.shape for name, weight in synthetic_weights((autoencoder or published_flux2()).build).items()
    }
    return shapes | {"bn.running_mean": (128,), "bn.running_var": (128,)}


def files_of_source(source, shapes, architecture="sd", types=GGUF_TYPES):
    """The file that a source names or, if that is a GGUF file, it and its siblings in all the `types`."""
    name = HubReference.parse(source.address).file
    if not name.endswith(".gguf"):
        return {name: MadeUpFile(name, shapes, quant=source.quant)}
    names = (name.replace(quant_in(name), quant) for quant in types)
    return {each: MadeUpFile(each, shapes, architecture) for each in names}


def repositories_of(name, denoiser, llm, vae, types=GGUF_TYPES):
    """Files of these shapes for the first addresses of a catalogue entry, by repository and name."""
    entry = entry_named(name)
    sources = (entry.sources[0], entry.needs["llm"].sources[0], entry.needs["vae"].sources[0])
    architecture = "qwen3vl" if "VL" in sources[1].address else "qwen3"
    repositories = {}
    for source, shapes in zip(sources, (denoiser, llm, vae), strict=True):
        files = files_of_source(source, shapes, architecture if shapes is llm else "sd", types)
        repositories.setdefault(source.address.partition(":")[0], {}).update(files)
    return repositories


def publish(hub, repositories):
    """Add the files to those that the hub has, and return them by their names."""
    for name, files in repositories.items():
        hub.add(name, (hub.repositories[name].files if name in hub.repositories else {}) | files)
    return {name: file for files in repositories.values() for name, file in files.items()}
