import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwire
from opwire.cli import main
from support import random

X, W, DY = random(2, 3, 7, 7), random(4, 3, 3, 3, seed=1), random(2, 4, 3, 3, seed=2)


@pytest.fixture
def command(server, tmp_path, monkeypatch, capsys):
    """Runs a command line beside x.npy, w.npy and dy.npy, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPWIRE_ADDRESS", server.address)
    for name, array in {"x": X, "w": W, "dy": DY}.items():
        np.save(name, array)

    def run(line, status=0):
        try:
            actual = main(shlex.split(line))
        except SystemExit as exit:
            actual = exit.code
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed.err if status else printed.out

    return run


def test_run_writes_outputs_and_gradients(command, client):
    printed = command("run conv2d x.npy w.npy --attr strides=2 --output-grad dy.npy --out a/b/")
    expected = client.run("conv2d", [X, W], {"strides": 2}, output_grads=[DY])
    assert_array_equal(np.load("a/b/output_0.npy"), expected.outputs[0])
    assert_array_equal(np.load("a/b/grad_0.npy"), expected.grads[0])
    assert_array_equal(np.load("a/b/grad_1.npy"), expected.grads[1])
    assert expected.kernels[0] in printed


def test_wrt_chooses_the_files(command, tmp_path):
    command("run conv2d x.npy w.npy --attr strides=2 --output-grad dy.npy --wrt 1 --out r")
    assert {path.name for path in (tmp_path / "r").iterdir()} == {"output_0.npy", "grad_1.npy"}


def test_out_never_mixes_two_runs(command, tmp_path):
    command("run conv2d x.npy w.npy --attr strides=2 --output-grad dy.npy --out r")
    np.save("r/grad_notes", X)
    assert "grad_0.npy would be removed" in command("run relu r/grad_0.npy --out r", status=1)
    assert np.load("r/output_0.npy").shape == DY.shape
    command("run relu x.npy --out r")
    assert {path.name for path in (tmp_path / "r").iterdir()} == {"output_0.npy", "grad_notes.npy"}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_gives_its_arrays_in_order(command, client, save):
    save("both", x=X, filter=W)
    command("run conv2d both.npz --attr strides=2 --output-grad dy.npy --out .")
    expected = client.run("conv2d", [X, W], {"strides": 2}, output_grads=[DY])
    assert_array_equal(np.load("grad_1.npy"), expected.grads[1])


def test_a_pipe_is_read(command, tmp_path):
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write((tmp_path / "x.npy").read_bytes())
        command(f"run relu /dev/fd/{reader} --out .")
    assert_array_equal(np.load("output_0.npy"), np.maximum(X, 0))


def test_without_out_the_results_are_printed(command):
    np.save("small", [-1.5, 2.5])
    assert "[0.  2.5]" in command("run ReLU small.npy")


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("--attr ksize=3,2", "[2, 3, 5, 6]"),
        ("--attr 'ksize=[3, 2]' --attr 'strides = (1, 2)'", "[2, 3, 5, 3]"),
        ("--attr ksize=2 --attr strides=2 --attr ceil_mode=TRUE", "[2, 3, 4, 4]"),
        ("--attr ksize=3 --attr paddings=same", "[2, 3, 7, 7]"),
        ("--attr ksize=3 --attr paddings=[[0,0],[0,0],[1,2],[0,0]]", "[2, 3, 8, 5]"),
    ],
)
def test_attribute_spellings(command, attributes, shape):
    assert command(f"run pool2d x.npy --shapes {attributes}") == f"output_0: float32 {shape}\n"


@pytest.mark.parametrize("stored", [np.asfortranarray(X), X.astype(">f4")])
def test_files_in_any_order(command, stored):
    np.save("stored", stored)
    command("run relu stored.npy --out .")
    assert_array_equal(np.load("output_0.npy"), np.maximum(X, 0))


@pytest.mark.parametrize("form", ["<i2", ">i2"])
def test_int16_files_hold_integers(command, form):
    np.save("samples", np.array([1000, -32768], form))
    command("run cast samples.npy --attr dtype=f32 --out .")
    assert_array_equal(np.load("output_0.npy"), np.array([1000, -32768], np.float32), strict=True)


@pytest.mark.parametrize("form", ["<u2", ">u2", "<i2", "V2"])
def test_bf16_files(command, form):
    x = X.astype(opwire.bfloat16)
    np.save("half", x.view(np.uint16).astype(form) if form == ">u2" else x.view(form))
    assert ("i16" if form == "<i2" else "--dtype bf16") in command("run relu half.npy", status=1)
    command("run relu half.npy --dtype BF16 --out .")
    output = np.load("output_0.npy")
    assert output.dtype.kind == np.dtype(form).kind
    assert_array_equal(output.view(opwire.bfloat16), np.maximum(x, 0))


@pytest.mark.parametrize(
    ("line", "status", "lesson"),
    [
        ("run cnov2d x.npy w.npy", 1, "conv2d"),
        ("run conv2d x.npy w.npy --attr dilatons=2", 1, "dilations"),
        ("run conv2d x.npy w.npy --attr strides", 2, "NAME=VALUE"),
        ("run conv2d x.npy w.npy --attr groups=1 --attr groups=2", 1, "groups is given more"),
        ("run conv2d x.npy w.npy --wrt 1", 1, "--output-grad"),
        ("run relu x.npy --dtype bf16", 1, "converts nothing"),
        ("run relu missing.npy", 1, "missing.npy"),
        ("run relu x.npy --out w.npy", 1, "w.npy"),
        ("ops sofmax", 1, "did you mean softmax?"),
    ],
)
def test_errors_teach(command, line, status, lesson):
    assert lesson in command(line, status)


def test_unreadable_files_are_named(command, tmp_path):
    (tmp_path / "empty.npy").touch()
    (tmp_path / "text.npy").write_text("1,2,3\r\n4,5,6\r\n")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-5])
    np.save("objects", np.array([{}]))
    np.save("complex", [1j])
    content = (tmp_path / "x.npy").read_bytes()
    (tmp_path / "header.npy").write_bytes(content.replace(b"}", b"(", 1))
    (tmp_path / "two.npy").write_bytes(content * 2)
    (tmp_path / "archive.npy").write_bytes(b"PK" + content)
    for name in ("empty", "text", "cut", "objects", "complex", "header", "two", "archive"):
        assert f"{name}.npy" in command(f"run relu {name}.npy", status=1)
    assert "more data follows" in command("run relu two.npy", status=1)


def test_ops(command):
    assert "depthwise_conv2d" in command("ops")
    details = command("ops Conv2D")
    assert all(word in details for word in ("filter", "optional", "strides", "also spelt"))


def test_status_without_an_address_option(command, server):
    assert f" at {server.address}," in command("status")
    assert "--address" in command("--address unix:absent status", status=1)


def test_status_as_a_program(server):
    line = [sys.executable, "-m", "opwire", "--address", server.address, "status"]
    printed = subprocess.check_output(line, text=True)
    assert f"opwire {opwire.__version__} at {server.address}" in printed


def test_a_stopped_server_is_explained(command, start_server):
    stopped = start_server()
    stopped.stop()
    assert "--address" in command(f"status --address {stopped.address}", status=1)
