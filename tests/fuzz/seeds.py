"""Writes the fuzzer's first inputs into a folder, having checked that each op has one that runs."""

import json
import sys
from pathlib import Path

import grpc

from opwire.v1 import opwire_pb2 as pb

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "examples"))
from local_server import LocalServer  # noqa: E402

# As in script.h.
EXECUTE, BATCHED, PIPELINED, LOCKSTEP, CLOSE_EARLY, VANISH = range(6)

IMAGE = [2, 4, 5, 6]

# Besides cases.json: (op, input shapes, attributes). Ops that are in neither get IMAGE and no more.
USES = [
    ("conv2d", [[2, 32, 14, 14], [32, 32, 3, 3], [32]], {"paddings": 1}),
    ("conv2d", [[1, 12, 12, 17], [16, 17, 1, 1]], {"data_format": "NHWC", "strides": 2}),
    ("conv2d", [[1, 9, 9, 32], [32, 1, 3, 3]], {"data_format": "NHWC", "groups": 32}),
    ("conv1d_transpose", [[2, 4, 5], [4, 3, 2]], {"strides": 2}),
    ("conv2d_transpose", [IMAGE, [4, 3, 3, 2], [3]], {"strides": 2, "output_padding": 1}),
    ("conv3d_transpose", [[*IMAGE, 3], [4, 1, 2, 2, 2]], {"groups": 2}),
    ("max_pool1d_with_index", [[2, 4, 7]], {"kernel_size": 3}),
    ("add", [IMAGE, [4, 1, 1]], {}),
    ("matmul", [[2, 5, 7], [7, 3]], {}),
    ("matmul", [[70, 33], [33, 65]], {}),
    ("linear", [[5, 7], [7, 7], [7]], {}),
    ("pow", [IMAGE], {"factor": 2.5}),
    ("cast", [IMAGE], {"dtype": "bf16"}),
    ("sum", [IMAGE], {"axis": [0, 2]}),
    ("reshape", [IMAGE], {"shape": [0, -1]}),
    ("transpose", [IMAGE], {"perm": [0, 2, 3, 1]}),
    ("expand", [[4, 1, 6]], {"shape": IMAGE}),
    ("concat", [IMAGE, IMAGE], {"axis": 1}),
    ("pad", [IMAGE], {"paddings": [1, 2, 0, 1]}),
    ("pad", [IMAGE], {"paddings": [1, 2, 0, 1], "mode": "reflect"}),
    ("interpolate", [IMAGE], {"size": [7, 3]}),
    ("interpolate", [IMAGE], {"scale_factor": 1.5, "mode": "linear"}),
    ("layer_norm", [IMAGE, [6], [6]], {"begin_norm_axis": 3}),
    ("rms_norm", [IMAGE, [6]], {}),
    ("argmax", [IMAGE], {"axis": 1}),
    ("softmax_cross_entropy", [[5, 7], [5], [7]], {"label_smoothing": 0.1}),
    ("group_norm", [IMAGE, [4], [4]], {"groups": 2}),
    ("softmax_cross_entropy", [[5, 7], [5]], {"reduction": "mean"}),
    ("sgd", [IMAGE, IMAGE, [], IMAGE], {"momentum": 0.9}),
    ("adamw", [IMAGE, IMAGE, [], IMAGE, IMAGE, []], {}),
    ("interpolate", [IMAGE], {"size": [7, 3], "mode": "cubic"}),
    ("layer_norm", [IMAGE], {"with_statistics": True}),
    ("pow", [IMAGE, [6]], {}),
    ("slice_scatter", [IMAGE, [2, 2, 5, 6]], {"axes": 1, "starts": 1, "ends": 3}),
    ("embedding", [[3, 2], [5, 7]], {"padding_idx": 0}),
    ("gather", [IMAGE, [2, 3, 5, 6]], {"axis": 1}),
    ("scatter", [IMAGE, [6], [2, 3, 5, 6]], {"axis": 1, "accumulate": True}),
    ("index", [IMAGE, [3]], {"axis": 2}),
    ("index_put", [IMAGE, [6], [3]], {"axis": 2}),
    ("topk", [IMAGE], {"k": 2}),
    ("full", [], {"shape": IMAGE, "value": 0.5}),
    ("arange", [], {"end": 40.5}),
    ("uniform", [[2]], {"shape": IMAGE}),
    ("normal", [[2]], {"shape": IMAGE}),
    ("dropout", [IMAGE, [2]], {}),
    ("attention", [IMAGE, [2, 2, 7, 6], [2, 2, 7, 3]], {"is_causal": True}),
    ("attention", [IMAGE, IMAGE, IMAGE, [5, 5], [2]], {"dropout_p": 0.5}),
]

INTEGER_PORTS = {"labels", "ids", "indices", "state"}


def attribute(value):
    if not isinstance(value, list):
        kind = "string" if isinstance(value, str) else type(value).__name__
        return {f"{kind}_value": value}
    if value and isinstance(value[0], list):
        return {"nested_ints": {"lists": [{"values": row} for row in value]}}
    return {"ints": {"values": value}}


def tensor(shape, op="", port=""):
    if port == "condition":
        return pb.Tensor(dtype=pb.BOOL, shape=shape, data=b"\x01\x00\x07")
    if port in INTEGER_PORTS or op.startswith("bitwise"):
        return pb.Tensor(dtype=pb.I64, shape=shape, data=(1).to_bytes(8, "little"))
    return pb.Tensor(dtype=pb.F32, shape=shape, data=bytes.fromhex("0000803f0000003f0000c0bf"))


def as_graph(op, attrs, count):
    """The op, and then an addition and an activation that can fuse with it."""
    inputs = [f"v{i}" for i in range(count)]
    y, doubled, out = (f"v{count + i}" for i in range(3))
    nodes = [
        pb.Node(op=op, inputs=inputs, outputs=[y], attrs=attrs),
        pb.Node(op="add", inputs=[y, y], outputs=[doubled]),
        pb.Node(op="relu", inputs=[doubled], outputs=[out]),
    ]
    return pb.Graph(inputs=inputs, nodes=nodes, outputs=[out])


def as_session(op, attrs, tensors, variant):
    """Keeps the inputs, goes forward and backward, in one call and in two, and tidies up."""
    held = [{"resident": {"request": 1, "index": i}} for i in range(len(tensors))]
    target = {"defined": {"request": 2}} if variant % 2 else {"op": op, "attrs": attrs}
    dy = [{"resident": {"request": 3}}]
    requests = [
        {"put": {"tensors": tensors}, "upload": variant % 3 != 0},
        {"define": as_graph(op, attrs, len(tensors))},
        {"run": {**target, "inputs": held, "keep": True}},
        {"run": {**target, "inputs": held, "save": True, "keep": True, "send": [0]}},
        {"run": {"saved": {"request": 4, "index": 1}, "output_grads": dy}},
        {"run": {**target, "inputs": held, "output_grads": dy}, "timeout_seconds": 10},
        {"fetch": {"tensors": [{"request": 3}]}},
    ]
    commands = [{"request": {"id": i, **request}} for i, request in enumerate(requests, 1)]
    commands.insert(5, {"free": {"request": 4, "index": 1}})
    commands += [{"free": {"request": 1}}, {"cancel": variant % 8}]
    return pb.SessionRequest(commands=commands)


def crowded_session():
    """Uploads that wait for memory, results that travel in chunks, and a chunk of its own."""
    run = {"op": "relu", "inputs": [{"tensor": tensor([700_000])}]}
    commands = [{"request": {"id": i, "run": run, "upload": True}} for i in range(1, 5)]
    return pb.SessionRequest(commands=[*commands, {"chunk": {"request": 1, "data": b"1234"}}])


def donating_session():
    """Pipelined steps with a vjp node and parameters, each of which donates its weights."""
    scale = {"scale": {"parameter": 0}, "bias_after_scale": {"parameter": 1}}
    nodes = [
        pb.Node(op="softmax", inputs=["v0", "v1"], outputs=["v2"], vjp=True),
        pb.Node(op="scale", inputs=["v2"], outputs=["v3"], attrs=scale),
    ]
    requests = [
        {"put": {"tensors": [tensor(IMAGE)]}},
        {"define": pb.Graph(inputs=["v0", "v1"], nodes=nodes, outputs=["v3"])},
    ]
    for producer in 1, 3, 4:
        run = {
            "defined": {"request": 2},
            "inputs": [{"resident": {"request": producer}}, {"tensor": tensor(IMAGE)}],
            "parameters": [attribute(producer / 2), attribute(True)],
            "donate": [0],
            "keep": True,
        }
        requests.append({"run": run})
    commands = [{"request": {"id": i, **request}} for i, request in enumerate(requests, 1)]
    return pb.SessionRequest(commands=[*commands, {"cancel": 5}])


def write_seeds(folder, channel):
    describe = channel.unary_unary(
        "/opwire.v1.Opwire/Describe", None, pb.DescribeResponse.FromString
    )
    execute = channel.unary_unary("/opwire.v1.Opwire/Execute", pb.ExecuteRequest.SerializeToString)
    ops = {op.name: op for op in describe(b"").ops}
    cases = json.loads((ROOT / "tests/data/cases.json").read_text())["cases"]
    uses = USES + [(case["op"], case["inputs"], case["attrs"]) for case in cases]
    for name in sorted(ops.keys() - {use[0] for use in uses}):
        uses.append((name, [IMAGE] * len(ops[name].inputs), {}))

    seeds = [(mode, crowded_session()) for mode in (LOCKSTEP, CLOSE_EARLY, VANISH)]
    seeds += [(mode, donating_session()) for mode in (BATCHED, PIPELINED, LOCKSTEP)]
    for number, (op, shapes, attrs) in enumerate(uses):
        attrs = {name: attribute(value) for name, value in attrs.items()}
        ports = [port.name for port in ops[op].inputs]
        tensors = [tensor(shape, op, *ports[i : i + 1]) for i, shape in enumerate(shapes)]
        described = [{"dtype": each.dtype, "shape": each.shape} for each in tensors]
        # This raises for a new op that needs a line in USES.
        execute(pb.ExecuteRequest(op=op, attrs=attrs, inputs=described, validate_only=True))

        grads = [{"data": b"\x3f"}] if ops[op].outputs[0].differentiable else []
        for target in {"op": op, "attrs": attrs}, {"graph": as_graph(op, attrs, len(shapes))}:
            seeds.append((EXECUTE, pb.ExecuteRequest(**target, inputs=tensors, output_grads=grads)))
        seeds.append((BATCHED + number % 5, as_session(op, attrs, tensors, number)))
    numbers = {"dtype": pb.F16, "shape": [2], "values": [-1, 2]}
    seeds.append((EXECUTE, pb.ExecuteRequest(op="relu", inputs=[numbers])))

    folder.mkdir(parents=True, exist_ok=True)
    for number, (mode, message) in enumerate(seeds):
        body = message.SerializeToString(deterministic=True)
        (folder / f"seed-{number}").write_bytes(bytes([mode]) + body)


if __name__ == "__main__":
    with LocalServer() as server, grpc.insecure_channel(server.address) as channel:
        write_seeds(Path(sys.argv[1]), channel)
