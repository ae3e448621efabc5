"""Small ONNX files with the inputs and outputs of the published YOLOX, DWPose, Depth Anything, line art and BiRefNet.

    options = write_detectors(folder)  # {"person_detector": path, "pose_detector": path, ...}
    picture = photo((256, 256), people=[(80, 30, 170, 230)])

To them, a strongly red area is a person and a picture's subject, brighter is nearer, and a sharp change is a line.
"""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from PIL import Image

_MEAN = np.reshape([0.485, 0.456, 0.406], (1, 3, 1, 1))
_DEVIATION = np.reshape([0.229, 0.224, 0.225], (1, 3, 1, 1))
_REDNESS = np.reshape([1, -0.5, -0.5], (1, 3, 1, 1))
_LEAST_REDNESS = 0.35
BINS = (576, 768)


def photo(size=(256, 256), people=None, seed=0, grain=4):
    """A grainy blue-green scene that brightens downwards, with a red box for each person. By default it has one."""
    width, height = size
    if people is None:
        people = [(width * 3 // 10, height // 8, width * 7 // 10, height * 7 // 8)]
    pixels = np.linspace((30, 70, 110), (130, 190, 170), height)[:, None].repeat(width, axis=1)
    for left, top, right, bottom in people:
        pixels[top:bottom, left:right] = (225, 40, 35)
    pixels += np.random.default_rng(seed).normal(0, grain, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def standing_pose():
    """COCO-WholeBody's 133 points, as shares of the person's box."""
    head = [(0.5, 0.1), (0.56, 0.07), (0.44, 0.07), (0.64, 0.09), (0.36, 0.09)]
    left_side = [(0.72, 0.24), (0.84, 0.38), (0.88, 0.52), (0.62, 0.55), (0.66, 0.76), (0.68, 0.96)]
    body = np.array([*head, *(point for x, y in left_side for point in ((x, y), (1 - x, y)))])
    turn = np.linspace(0, 2 * np.pi, 68, endpoint=False)
    face = np.stack([0.5 + 0.13 * np.cos(turn), 0.1 + 0.07 * np.sin(turn)], axis=1)
    fingers = [(0.014 * (finger - 2) * joint, 0.022 * joint) for finger in range(5) for joint in range(1, 5)]
    hand = np.array([(0, 0), *fingers])
    return np.concatenate([body, body[[15] * 3 + [16] * 3], face, body[9] + hand, body[10] + hand * (-1, 1)])


def write_graph(path, text, **constants):
    """`text` is a graph in ONNX's own syntax. Lists of integers stay integers, and all else becomes f32."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return str(path)


def write_constant(path, input_shape, **outputs):
    """A network that gives these outputs for any picture."""
    kinds = {name: "int64" if array.dtype.kind == "i" else "float" for name, array in outputs.items()}
    declared = ", ".join(f"{kinds[name]}{list(array.shape)} {name}" for name, array in outputs.items())
    body = "\n".join(f"{name} = Identity(given_{name})" for name in outputs)
    given = {f"given_{name}": array for name, array in outputs.items()}
    return write_graph(path, f"g (float{list(input_shape)} input) => ({declared}) {{ {body} }}", **given)


def _redness():
    """The constants of a convolution that is positive where a picture with ImageNet's normalisation is red."""
    return {"redness": _REDNESS * _DEVIATION, "bias": [(_REDNESS * _MEAN).sum() - _LEAST_REDNESS]}


def write_person(path):
    """Each cell inside a red area predicts the box of the red runs that cross it. It takes BGR, up to 255."""

    def extent(axis, cells):
        return f"""
            clear_{axis} = Sub(one, {cells})
            gaps_{axis} = CumSum(clear_{axis}, last)
            own_{axis} = Unsqueeze(gaps_{axis}, second)
            other_{axis} = Unsqueeze(gaps_{axis}, first)
            equal_{axis} = Equal(own_{axis}, other_{axis})
            same_{axis} = Cast<to = 1>(equal_{axis})
            spread_{axis} = Unsqueeze({cells}, first)
            run_{axis} = Mul(same_{axis}, spread_{axis})
            count_{axis} = ReduceSum<keepdims = 0>(run_{axis}, second)
            length_{axis} = Max(count_{axis}, one)
            placed_{axis} = Mul(run_{axis}, offsets)
            sum_{axis} = ReduceSum<keepdims = 0>(placed_{axis}, second)
            centre_{axis} = Div(sum_{axis}, length_{axis})
            log_{axis} = Log(length_{axis})"""

    text = f"""g (float[1, 3, 640, 640] images) => (float[1, 8400, 85] output) {{
        pooled = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(images)
        excess = Conv(pooled, redness, bias)
        sign = Sign(excess)
        planes = Relu(sign)
        red = Reshape(planes, square)
        turned = Transpose(red)
        {extent("x", "red")}
        {extent("y", "turned")}
        centre = Transpose(centre_y)
        log = Transpose(log_y)
        clear = Sub(one, planes)
        near_clear = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(clear)
        inner = Sub(one, near_clear)
        score = Reshape(inner, square)
        stacked = Concat<axis = 0>(centre_x, centre, log_x, log, score, score)
        columns = Reshape(stacked, table)
        rows = Transpose<perm = [0, 2, 1]>(columns)
        output = Pad(rows, padding)
    }}"""
    offsets = np.arange(80) + 0.5 - np.arange(80)[:, None]
    shapes = {"square": [80, 80], "table": [1, 6, 6400], "padding": [0, 0, 0, 0, 2000, 79]}
    colour = {"redness": _REDNESS[:, ::-1] / 255, "bias": [-_LEAST_REDNESS]}
    return write_graph(path, text, one=1.0, last=1, first=[1], second=[2], offsets=offsets, **shapes, **colour)


def write_pose(path, points=133):
    """It lays `standing_pose` over the red area of its crop, and sees nothing if there is none."""

    def scores(axis):
        return f"""
            profile_{axis} = ReduceMax<axes = [{2 if axis == "x" else 3}], keepdims = 0>(red)
            length_{axis} = ReduceSum(profile_{axis}, last)
            placed_{axis} = Mul(profile_{axis}, pixels_{axis})
            sum_{axis} = ReduceSum(placed_{axis}, last)
            count_{axis} = Max(length_{axis}, one)
            centre_{axis} = Div(sum_{axis}, count_{axis})
            offset_{axis} = Mul(length_{axis}, pose_{axis})
            point_{axis} = Add(centre_{axis}, offset_{axis})
            distance_{axis} = Sub(bins_{axis}, point_{axis})
            square_{axis} = Mul(distance_{axis}, distance_{axis})
            falling_{axis} = Sub(one, square_{axis})
            peak_{axis} = Relu(falling_{axis})
            seen_{axis} = Min(length_{axis}, one)
            simcc_{axis} = Mul(peak_{axis}, seen_{axis})"""

    text = f"""g (float[batch, 3, 384, 288] input)
        => (float[batch, {points}, {BINS[0]}] simcc_x, float[batch, {points}, {BINS[1]}] simcc_y) {{
        excess = Conv(input, redness, bias)
        sign = Sign(excess)
        red = Relu(sign)
        {scores("x")}
        {scores("y")}
    }}"""
    constants = {"one": 1.0, "last": [2], **_redness()}
    for axis, bins, shares in zip("xy", BINS, standing_pose()[:points].T, strict=True):
        constants[f"pixels_{axis}"] = np.arange(bins / 2)
        constants[f"bins_{axis}"] = np.arange(bins) / 2
        constants[f"pose_{axis}"] = shares[:, None] - 0.5
    return write_graph(path, text, **constants)


def write_depth(path, size=("height", "width")):
    """It gives the brightness, in which each colour counts differently, blurred so that no grain is left."""
    text = f"""g (float[batch, 3, {size[0]}, {size[1]}] pixel_values)
        => (float[batch, rows, columns] predicted_depth) {{
        brightness = Conv(pixel_values, weights, bias)
        columns_blurred = AveragePool<kernel_shape = [31, 1], pads = [15, 0, 15, 0]>(brightness)
        blurred = AveragePool<kernel_shape = [1, 31], pads = [0, 15, 0, 15]>(columns_blurred)
        predicted_depth = Squeeze(blurred, channel)
    }}"""
    return write_graph(path, text, weights=np.reshape([0.6, 0.3, 0.1], (1, 3, 1, 1)), bias=[3.0], channel=[1])


def write_lineart(path):
    """It draws in black on white, where the red channel changes."""
    text = """g (float[batch, 3, height, width] input) => (float[batch, 1, height, width] output) {
        red = Conv(input, weights)
        most = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(red)
        negated = Neg(red)
        least = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(negated)
        change = Add(most, least)
        margin = Sub(threshold, change)
        logits = Mul(margin, steepness)
        output = Sigmoid(logits)
    }"""
    return write_graph(path, text, weights=np.reshape([1.0, 0, 0], (1, 3, 1, 1)), threshold=0.14, steepness=60.0)


def write_background(path, size=(1024, 1024), dtype="float", ends_in="Identity"):
    """It gives logits, or probabilities if it `ends_in` "Sigmoid". `size` may have names, and `dtype` be "float16"."""
    sides = f"{size[0]}, {size[1]}"
    text = f"""g ({dtype}[1, 3, {sides}] input_image) => ({dtype}[1, 1, {sides}] output_image) {{
        wide = Cast<to = 1>(input_image)
        excess = Conv(wide, redness, bias)
        logits = Mul(excess, steepness)
        result = {ends_in}(logits)
        output_image = Cast<to = {10 if dtype == "float16" else 1}>(result)
    }}"""
    return write_graph(path, text, steepness=40.0, **_redness())


def write_detectors(folder):
    """Write all five, and return their paths by option."""
    folder = Path(folder)
    return {
        "person_detector": write_person(folder / "yolox_l.onnx"),
        "pose_detector": write_pose(folder / "dw-ll_ucoco_384.onnx"),
        "depth_detector": write_depth(folder / "depth_anything_v2_vits.onnx"),
        "lineart_detector": write_lineart(folder / "informative-drawings.onnx"),
        "background_detector": write_background(folder / "BiRefNet-general.onnx"),
    }
