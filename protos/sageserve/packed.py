"""The API's messages with some fields seen as `bytes`, which have the same form on the wire.

A packed `repeated float` then moves to and from NumPy in one copy. The server leaves nodes and streamed items unparsed.
"""

from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from sageserve.v1 import embedding_pb2

SERVICE = embedding_pb2.DESCRIPTOR.services_by_name["EmbeddingService"]
UNARY_METHODS = [method for method in SERVICE.methods if method.name != "Stream"]
# Maps each field of a stream message to its unary method.
STREAMED_METHODS = {"embed": "Embed", "predict": "Predict", "update": "UpdateGraph"}
STREAMED_FIELDS = {method: field for field, method in STREAMED_METHODS.items()}


def _add_merged_stream_request(file: FileDescriptorProto) -> None:
    """Add a `StreamRequest` whose items have no known fields, so that they stay serialized.

    Unlike a `bytes` field, which keeps only its last occurrence, a message field merges all of them.
    """
    file.message_type.add(name="Unparsed")
    merged = file.message_type.add()
    merged.CopyFrom(next(message for message in file.message_type if message.name == "StreamRequest"))
    merged.name = "MergedStreamRequest"
    for field in merged.field:
        field.type_name = ".sageserve.v1.Unparsed"


def _build_message_classes(raw_nodes: bool) -> Any:
    file = FileDescriptorProto.FromString(embedding_pb2.DESCRIPTOR.serialized_pb)
    if raw_nodes:
        _add_merged_stream_request(file)
    for message_name, field in ((message.name, field) for message in file.message_type for field in message.field):
        if field.type == FieldDescriptorProto.TYPE_FLOAT and field.label == FieldDescriptorProto.LABEL_REPEATED:
            field.type, field.label = FieldDescriptorProto.TYPE_BYTES, FieldDescriptorProto.LABEL_OPTIONAL
        elif raw_nodes and (field.type_name == ".sageserve.v1.Node" or message_name.startswith("Stream")):
            field.type = FieldDescriptorProto.TYPE_BYTES
            field.ClearField("type_name")
    types = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return SimpleNamespace(**{name: message_factory.GetMessageClass(descriptor) for name, descriptor in types.items()})


# CLIENT_MESSAGES is only valid for floats that this package wrote. Other writers may send them unpacked or split.
CLIENT_MESSAGES = _build_message_classes(raw_nodes=False)
SERVER_MESSAGES = _build_message_classes(raw_nodes=True)
