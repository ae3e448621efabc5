"""The few fields of an ONNX file that sdnet looks at. protobuf keeps all the others as they are.

The `onnx` package has the whole format, but it is large, and ONNX Runtime does not need it.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

# The names and the numbers are those of onnx.proto.
_SCHEMA = """
name: "onnx.proto"
message_type {
  name: "Model"
  field { name: "graph" number: 7 type_name: "Graph" }
  field { name: "opset_import" number: 8 type: TYPE_BYTES label: LABEL_REPEATED }
}
message_type {
  name: "Graph"
  field { name: "input" number: 11 type_name: "ValueInfo" label: LABEL_REPEATED }
  field { name: "output" number: 12 type_name: "ValueInfo" label: LABEL_REPEATED }
  field { name: "value_info" number: 13 type_name: "ValueInfo" label: LABEL_REPEATED }
}
message_type { name: "ValueInfo" field { name: "type" number: 2 type_name: "Type" } }
message_type { name: "Type" field { name: "tensor_type" number: 1 type_name: "Tensor" } }
message_type { name: "Tensor" field { name: "shape" number: 2 type: TYPE_BYTES } }
"""


@cache
def _model_class() -> Any:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    file = descriptor_pool.DescriptorPool().AddSerializedFile(schema.SerializeToString())
    return message_factory.GetMessageClass(file.message_types_by_name["Model"])


def parse_model(data: bytes) -> Any:
    """It raises protobuf's DecodeError for bytes that are cut short or are no such message."""
    return _model_class().FromString(data)


def with_free_size(data: bytes) -> bytes:
    """The model without the shapes that it declares, so that ONNX Runtime runs it on a picture of any size."""
    model = parse_model(data)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    model.graph.ClearField("value_info")
    return bytes(model.SerializeToString())
