from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    F64: _ClassVar[DType]
    F32: _ClassVar[DType]
    F16: _ClassVar[DType]
    BF16: _ClassVar[DType]
    I32: _ClassVar[DType]
    I64: _ClassVar[DType]
    U8: _ClassVar[DType]
    I16: _ClassVar[DType]
    I8: _ClassVar[DType]
    BOOL: _ClassVar[DType]
DTYPE_UNSPECIFIED: DType
F64: DType
F32: DType
F16: DType
BF16: DType
I32: DType
I64: DType
U8: DType
I16: DType
I8: DType
BOOL: DType

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "values")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class IntList(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...

class FloatList(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class IntLists(_message.Message):
    __slots__ = ("lists",)
    LISTS_FIELD_NUMBER: _ClassVar[int]
    lists: _containers.RepeatedCompositeFieldContainer[IntList]
    def __init__(self, lists: _Optional[_Iterable[_Union[IntList, _Mapping]]] = ...) -> None: ...

class Attribute(_message.Message):
    __slots__ = ("bool_value", "int_value", "float_value", "string_value", "ints", "floats", "nested_ints", "parameter")
    BOOL_VALUE_FIELD_NUMBER: _ClassVar[int]
    INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    FLOAT_VALUE_FIELD_NUMBER: _ClassVar[int]
    STRING_VALUE_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    NESTED_INTS_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    bool_value: bool
    int_value: int
    float_value: float
    string_value: str
    ints: IntList
    floats: FloatList
    nested_ints: IntLists
    parameter: int
    def __init__(self, bool_value: bool = ..., int_value: _Optional[int] = ..., float_value: _Optional[float] = ..., string_value: _Optional[str] = ..., ints: _Optional[_Union[IntList, _Mapping]] = ..., floats: _Optional[_Union[FloatList, _Mapping]] = ..., nested_ints: _Optional[_Union[IntLists, _Mapping]] = ..., parameter: _Optional[int] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "op", "inputs", "outputs", "attrs", "vjp")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    VJP_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    attrs: _containers.MessageMap[str, Attribute]
    vjp: bool
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., attrs: _Optional[_Mapping[str, Attribute]] = ..., vjp: bool = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("inputs", "nodes", "outputs")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, inputs: _Optional[_Iterable[str]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[str]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("receive_seconds", "plan_seconds", "queue_seconds", "compute_seconds")
    RECEIVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PLAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    receive_seconds: float
    plan_seconds: float
    queue_seconds: float
    compute_seconds: float
    def __init__(self, receive_seconds: _Optional[float] = ..., plan_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class ExecuteRequest(_message.Message):
    __slots__ = ("op", "attrs", "graph", "inputs", "output_grads", "grad_outputs", "wrt", "device", "allow_tf32", "validate_only", "parameters")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_GRADS_FIELD_NUMBER: _ClassVar[int]
    GRAD_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    WRT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_TF32_FIELD_NUMBER: _ClassVar[int]
    VALIDATE_ONLY_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    op: str
    attrs: _containers.MessageMap[str, Attribute]
    graph: Graph
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    output_grads: _containers.RepeatedCompositeFieldContainer[Tensor]
    grad_outputs: _containers.RepeatedScalarFieldContainer[int]
    wrt: _containers.RepeatedScalarFieldContainer[int]
    device: str
    allow_tf32: bool
    validate_only: bool
    parameters: _containers.RepeatedCompositeFieldContainer[Attribute]
    def __init__(self, op: _Optional[str] = ..., attrs: _Optional[_Mapping[str, Attribute]] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., output_grads: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., grad_outputs: _Optional[_Iterable[int]] = ..., wrt: _Optional[_Iterable[int]] = ..., device: _Optional[str] = ..., allow_tf32: bool = ..., validate_only: bool = ..., parameters: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ...) -> None: ...

class ExecuteResponse(_message.Message):
    __slots__ = ("outputs", "grads", "device", "kernels", "timing", "request_id")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    GRADS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    grads: _containers.RepeatedCompositeFieldContainer[Tensor]
    device: str
    kernels: _containers.RepeatedScalarFieldContainer[str]
    timing: Timing
    request_id: str
    def __init__(self, outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., grads: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., device: _Optional[str] = ..., kernels: _Optional[_Iterable[str]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class ResidentId(_message.Message):
    __slots__ = ("request", "index")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    request: int
    index: int
    def __init__(self, request: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class Operand(_message.Message):
    __slots__ = ("tensor", "resident")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    tensor: Tensor
    resident: ResidentId
    def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ..., resident: _Optional[_Union[ResidentId, _Mapping]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("op", "graph", "defined", "saved", "attrs", "inputs", "output_grads", "grad_outputs", "wrt", "device", "allow_tf32", "validate_only", "keep", "send", "save", "parameters", "donate")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    DEFINED_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_GRADS_FIELD_NUMBER: _ClassVar[int]
    GRAD_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    WRT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_TF32_FIELD_NUMBER: _ClassVar[int]
    VALIDATE_ONLY_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    SEND_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    DONATE_FIELD_NUMBER: _ClassVar[int]
    op: str
    graph: Graph
    defined: ResidentId
    saved: ResidentId
    attrs: _containers.MessageMap[str, Attribute]
    inputs: _containers.RepeatedCompositeFieldContainer[Operand]
    output_grads: _containers.RepeatedCompositeFieldContainer[Operand]
    grad_outputs: _containers.RepeatedScalarFieldContainer[int]
    wrt: _containers.RepeatedScalarFieldContainer[int]
    device: str
    allow_tf32: bool
    validate_only: bool
    keep: bool
    send: _containers.RepeatedScalarFieldContainer[int]
    save: bool
    parameters: _containers.RepeatedCompositeFieldContainer[Attribute]
    donate: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, op: _Optional[str] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., defined: _Optional[_Union[ResidentId, _Mapping]] = ..., saved: _Optional[_Union[ResidentId, _Mapping]] = ..., attrs: _Optional[_Mapping[str, Attribute]] = ..., inputs: _Optional[_Iterable[_Union[Operand, _Mapping]]] = ..., output_grads: _Optional[_Iterable[_Union[Operand, _Mapping]]] = ..., grad_outputs: _Optional[_Iterable[int]] = ..., wrt: _Optional[_Iterable[int]] = ..., device: _Optional[str] = ..., allow_tf32: bool = ..., validate_only: bool = ..., keep: bool = ..., send: _Optional[_Iterable[int]] = ..., save: bool = ..., parameters: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ..., donate: _Optional[_Iterable[int]] = ...) -> None: ...

class Put(_message.Message):
    __slots__ = ("tensors", "device")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    device: str
    def __init__(self, tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., device: _Optional[str] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[ResidentId]
    def __init__(self, tensors: _Optional[_Iterable[_Union[ResidentId, _Mapping]]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "timeout_seconds", "upload", "run", "put", "fetch", "define", "traceparent")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    DEFINE_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    id: int
    timeout_seconds: float
    upload: bool
    run: Run
    put: Put
    fetch: Fetch
    define: Graph
    traceparent: str
    def __init__(self, id: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., upload: bool = ..., run: _Optional[_Union[Run, _Mapping]] = ..., put: _Optional[_Union[Put, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ..., define: _Optional[_Union[Graph, _Mapping]] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("request", "index", "data")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    request: int
    index: int
    data: bytes
    def __init__(self, request: _Optional[int] = ..., index: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("request", "chunk", "free", "cancel")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    request: Request
    chunk: Chunk
    free: ResidentId
    cancel: int
    def __init__(self, request: _Optional[_Union[Request, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., free: _Optional[_Union[ResidentId, _Mapping]] = ..., cancel: _Optional[int] = ...) -> None: ...

class SessionRequest(_message.Message):
    __slots__ = ("commands",)
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("max_pending_requests", "inline_bytes", "session_id")
    MAX_PENDING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    INLINE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    max_pending_requests: int
    inline_bytes: int
    session_id: str
    def __init__(self, max_pending_requests: _Optional[int] = ..., inline_bytes: _Optional[int] = ..., session_id: _Optional[str] = ...) -> None: ...

class Draining(_message.Message):
    __slots__ = ("grace_seconds", "idle_seconds")
    GRACE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    grace_seconds: float
    idle_seconds: float
    def __init__(self, grace_seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("tensor", "resident", "chunked")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    CHUNKED_FIELD_NUMBER: _ClassVar[int]
    tensor: Tensor
    resident: ResidentId
    chunked: bool
    def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ..., resident: _Optional[_Union[ResidentId, _Mapping]] = ..., chunked: bool = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("request", "code", "message", "outputs", "grads", "state", "device", "kernels", "timing")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    GRADS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    request: int
    code: int
    message: str
    outputs: _containers.RepeatedCompositeFieldContainer[Result]
    grads: _containers.RepeatedCompositeFieldContainer[Result]
    state: ResidentId
    device: str
    kernels: _containers.RepeatedScalarFieldContainer[str]
    timing: Timing
    def __init__(self, request: _Optional[int] = ..., code: _Optional[int] = ..., message: _Optional[str] = ..., outputs: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., grads: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., state: _Optional[_Union[ResidentId, _Mapping]] = ..., device: _Optional[str] = ..., kernels: _Optional[_Iterable[str]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("welcome", "proceed", "reply", "chunk", "draining")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    PROCEED_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    proceed: int
    reply: Reply
    chunk: Chunk
    draining: Draining
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., proceed: _Optional[int] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., draining: _Optional[_Union[Draining, _Mapping]] = ...) -> None: ...

class SessionResponse(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TensorInfo(_message.Message):
    __slots__ = ("name", "optional", "differentiable", "repeated")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    DIFFERENTIABLE_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    name: str
    optional: bool
    differentiable: bool
    repeated: bool
    def __init__(self, name: _Optional[str] = ..., optional: bool = ..., differentiable: bool = ..., repeated: bool = ...) -> None: ...

class AttributeInfo(_message.Message):
    __slots__ = ("name", "aliases", "description")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    description: str
    def __init__(self, name: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., description: _Optional[str] = ...) -> None: ...

class OpInfo(_message.Message):
    __slots__ = ("name", "summary", "inputs", "outputs", "attrs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    name: str
    summary: str
    inputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    attrs: _containers.RepeatedCompositeFieldContainer[AttributeInfo]
    def __init__(self, name: _Optional[str] = ..., summary: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., attrs: _Optional[_Iterable[_Union[AttributeInfo, _Mapping]]] = ...) -> None: ...

class DeviceInfo(_message.Message):
    __slots__ = ("name", "description", "workers", "memory_limit_bytes", "memory_used_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    workers: int
    memory_limit_bytes: int
    memory_used_bytes: int
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., workers: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., memory_used_bytes: _Optional[int] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_rank", "max_graph_nodes", "max_queued_requests", "max_sessions", "max_job_seconds")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAPH_NODES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MAX_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_JOB_SECONDS_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_rank: int
    max_graph_nodes: int
    max_queued_requests: int
    max_sessions: int
    max_job_seconds: float
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_rank: _Optional[int] = ..., max_graph_nodes: _Optional[int] = ..., max_queued_requests: _Optional[int] = ..., max_sessions: _Optional[int] = ..., max_job_seconds: _Optional[float] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("version", "ops", "devices", "limits", "gpu_problem")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    GPU_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    version: str
    ops: _containers.RepeatedCompositeFieldContainer[OpInfo]
    devices: _containers.RepeatedCompositeFieldContainer[DeviceInfo]
    limits: Limits
    gpu_problem: str
    def __init__(self, version: _Optional[str] = ..., ops: _Optional[_Iterable[_Union[OpInfo, _Mapping]]] = ..., devices: _Optional[_Iterable[_Union[DeviceInfo, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., gpu_problem: _Optional[str] = ...) -> None: ...
