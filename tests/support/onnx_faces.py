"""Small ONNX files with the inputs and outputs of YuNet and of Ultralytics' exports.

    picture = with_faces((256, 192), [(32, 40, 72, 80)])
    load_detector(write_yunet(path)).detect(picture)  # one face, within a pixel or two of that box

To both, a red square with sides of 24 to 80 pixels is a face, if no other lies within 48 pixels of its middle. To the
YOLO, a green square is a hand. It measures them in its input, to which a picture is scaled: 256 pixels by default.
`write_fixed_yolo` finds the same boxes in any picture, such as the noise that a model with random weights draws.
"""

import numpy as np
import onnx
from PIL import Image

from support.onnx_maps import photo, write_graph

RED, GREEN = (225, 40, 35), (30, 220, 40)
# The eyes, the nose and the corners of the mouth, from the middle of a face and in its sides.
LANDMARKS = np.array([(-0.2, -0.15), (0.2, -0.15), (0, 0.05), (-0.15, 0.25), (0.15, 0.25)])
_REACH = 5  # a cell of 8 pixels sees so many others on each side


def with_faces(size, faces, hands=(), seed=0):
    picture = photo(size, people=faces, seed=seed)
    for box in hands:
        picture.paste(Image.new("RGB", (box[2] - box[0], box[3] - box[1]), GREEN), box)
    return picture


def _measuring(name, colour):
    """Nodes that give each cell a score, and the offset and the side of the coloured area around it, all in cells."""
    return f"""
        {name}_tint = Conv<kernel_shape=[1,1]>(input, {colour}, threshold)
        {name}_painted = Clip({name}_tint, zero, one)
        {name}_share = AveragePool<kernel_shape=[8,8], strides=[8,8]>({name}_painted)
        {name}_sum = Conv<kernel_shape=[11,11], pads=[5,5,5,5]>({name}_share, window)
        {name}_area = Add({name}_sum, tiny)
        {name}_moments = Conv<kernel_shape=[11,11], pads=[5,5,5,5]>({name}_share, ramps)
        {name}_offset = Div({name}_moments, {name}_area)
        {name}_side = Sqrt({name}_area)
        {name}_squares = Mul({name}_offset, {name}_offset)
        {name}_logit = Conv<kernel_shape=[1,1]>({name}_squares, falling, peak)
        {name}_centred = Sigmoid({name}_logit)
        {name}_score = Mul({name}_centred, {name}_share)
    """


def _measuring_constants():
    steps = np.arange(-_REACH, _REACH + 1.0)
    return {
        "threshold": np.array([-4.0]),
        "zero": 0.0,
        "one": 1.0,
        "tiny": np.full((1, 1, 1, 1), 1e-3),
        "window": np.ones((1, 1, 11, 11)),
        "ramps": np.stack(np.meshgrid(steps, steps))[:, None],
        "falling": np.array([-2.0, -2.1]).reshape(1, 2, 1, 1),
        "peak": np.array([3.5]),
    }


def _mixing(rows):
    """A 1x1 convolution's weights."""
    return np.array(rows, float)[..., None, None]


def write_yunet(path, fixed_side=None):
    """With `fixed_side` it declares one size, as OpenCV Zoo's file does."""
    size = f"{fixed_side},{fixed_side}" if fixed_side else "height,width"
    widths = {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}
    nodes = _measuring("face", "redness")
    nodes += """
        log_side = Log(face_side)
        measures = Concat<axis=1>(face_offset, face_side, log_side)
        cls_8_cells = Relu(face_score)
        obj_8_cells = Relu(face_score)
        bbox_8_cells = Conv<kernel_shape=[1,1]>(measures, to_box, box_start)
        kps_8_cells = Conv<kernel_shape=[1,1]>(measures, to_points, points_start)
    """
    outputs = []
    constants = {}
    for head, width in widths.items():
        constants |= {f"{head}_shape": [1, -1, width], f"{head}_nothing": np.zeros((width, 1, 1, 1))}
        for stride in (8, 16, 32):
            name, step = f"{head}_{stride}", stride // 8
            if stride > 8:
                nodes += f"{name}_cells = Conv<kernel_shape=[1,1], strides=[{step},{step}]>(face_share, {head}_nothing)"
            nodes += f"""
                {name}_rows = Transpose<perm=[0,2,3,1]>({name}_cells)
                {name} = Reshape({name}_rows, {head}_shape)
            """
            outputs.append(
                f"float[1,{(fixed_side // stride) ** 2 if fixed_side else f'cells_{stride}'},{width}] {name}"
            )
    write_graph(
        path,
        f"yunet (float[1,3,{size}] input) => ({', '.join(outputs)}) {{ {nodes} }}",
        **_measuring_constants(),
        **constants,
        redness=_mixing([[-0.025, -0.025, 0.05]]),  # it takes blue first, from 0 to 255
        to_box=_mixing([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1]]),
        box_start=np.array([0.5, 0.5, 0, 0]),
        to_points=_mixing([row for x, y in LANDMARKS for row in ([1, 0, x, 0], [0, 1, y, 0])]),
        points_start=np.full(10, 0.5),
    )
    return str(path)


def write_yolo(path, layout="v8", task="detect", side=256, named=True):
    """`layout` is v8, v5 or end-to-end, and `task` is detect, segment or pose. With no `side`, it takes any size."""
    weights = {"detect": 0, "segment": 2, "pose": 15}[task]
    extras = {"detect": "", "segment": ", face_share, hand_share", "pose": ", points"}[task]
    nodes = (
        _measuring("face", "redness")
        + _measuring("hand", "greenness")
        + """
        face_measures = Concat<axis=1>(face_offset, face_side)
        hand_measures = Concat<axis=1>(hand_offset, hand_side)
        is_hand = Greater(hand_share, face_share)
        own = Where(is_hand, hand_measures, face_measures)
        no_cells = Mul(face_share, zero)
        cells = Add(no_cells, one)
        column = CumSum(cells, across)
        row = CumSum(cells, down)
        measures = Concat<axis=1>(own, column, row)
        box = Conv<kernel_shape=[1,1]>(measures, to_box, box_start)
        points = Conv<kernel_shape=[1,1]>(measures, to_points, points_start)
        score = Max(face_score, hand_score)
        hand = Cast<to=1>(is_hand)
        """
    )
    columns = {
        "v8": "box, face_score, hand_score",
        "v5": "box, score, face_share, hand_share",
        "end-to-end": "box, score, hand",
    }[layout]
    width = (7 if layout == "v5" else 6) + weights
    nodes += f"""
        fine = Concat<axis=1>({columns}{extras})
        middle = Conv<kernel_shape=[1,1], strides=[2,2]>(fine, nothing)
        coarse = Conv<kernel_shape=[1,1], strides=[4,4]>(fine, nothing)
        fine_rows = Reshape(fine, flat)
        middle_rows = Reshape(middle, flat)
        coarse_rows = Reshape(coarse, flat)
        table = Concat<axis=2>(fine_rows, middle_rows, coarse_rows)
    """
    if layout == "v8":
        nodes += "output0 = Identity(table)"
    elif layout == "v5":
        nodes += """
            unused = Mul(table, zero)
            anchors = Concat<axis=2>(table, unused, unused)
            output0 = Transpose<perm=[0,2,1]>(anchors)
        """
    else:  # only the best cell of each square keeps its score
        nodes += """
            highest = MaxPool<kernel_shape=[7,7], pads=[3,3,3,3]>(score)
            is_best = Equal(score, highest)
            best = Where(is_best, score, no_cells)
            scores = Flatten(best)
            top_scores, places = TopK(scores, most)
            chosen = Reshape(places, any_length)
            kept = Where(is_best, fine, no_cells)
            kept_rows = Reshape(kept, flat)
            top = Gather<axis=2>(kept_rows, chosen)
            output0 = Transpose<perm=[0,2,1]>(top)
        """
    outputs = "float[1,rows,columns] output0"
    if task == "segment":
        outputs += ", float[1,2,mask_height,mask_width] output1"
        nodes += """
            tints = Concat<axis=1>(face_tint, hand_tint)
            output1 = AveragePool<kernel_shape=[4,4], strides=[4,4]>(tints)
        """
    x, y = np.array([8, 0, 0, 8, 0]), np.array([0, 8, 0, 0, 8])  # of the middle, from the measures
    length = np.array([0, 0, 8, 0, 0])
    corners = [x - length / 2, y - length / 2, x + length / 2, y + length / 2]
    size = f"{side},{side}" if side else "height,width"
    write_graph(
        path,
        f"yolo (float[1,3,{size}] images) => ({outputs}) {{ input = Identity(images) {nodes} }}",
        **_measuring_constants(),
        redness=_mixing([[12.75, -6.4, -6.4]]),
        greenness=_mixing([[-6.4, 12.75, -6.4]]),
        to_box=_mixing(corners if layout == "end-to-end" else [x, y, length, length]),
        box_start=np.array([-4.0] * 4 if layout == "end-to-end" else [-4.0, -4, 0, 0]),
        to_points=_mixing([row for dx, dy in LANDMARKS for row in (x + dx * length, y + dy * length, 0 * x)]),
        points_start=np.tile([-4.0, -4, 1], 5),
        nothing=np.zeros((width, width, 1, 1)),
        flat=[1, width, -1],
        across=[3],
        down=[2],
        most=[30],
        any_length=[-1],
    )
    metadata = {"task": task, "names": "{0: 'face', 1: 'hand'}", "imgsz": "[256, 256]", "stride": "32"}
    return _with_metadata(path, metadata if named else {})


def write_fixed_yolo(path, boxes, side=64):
    """It finds these boxes, best first, in any picture of `side` pixels. They are scaled for another size."""
    rows = np.zeros((1, 30, 6))
    for number, box in enumerate(boxes):
        rows[0, number, :5] = *box, 0.9 - 0.01 * number
    nodes = "mean = ReduceMean<keepdims=0>(images) nothing = Mul(mean, zero) output0 = Add(rows, nothing)"
    text = f"yolo (float[1,3,{side},{side}] images) => (float[1,30,6] output0) {{ {nodes} }}"
    write_graph(path, text, rows=rows, zero=0.0)
    return _with_metadata(path, {"names": "{0: 'face'}"})


def _with_metadata(path, metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return str(path)
