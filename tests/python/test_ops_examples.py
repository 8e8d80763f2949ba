"""The op reference against the server, and the examples that use ops directly."""

import re
import subprocess
import sys

import check_kernel
from support import ROOT


def test_reference_names_every_op_and_attribute(client):
    page = (ROOT / "docs/ops.md").read_text()
    sections = {text.split("\n")[0]: text for text in page.split("\n## ")}
    listed = {
        op: title
        for title, ops in re.findall(r"^\| \[(.+)\]\(#.+\) \| (.+) \|$", page, re.MULTILINE)
        for op in re.findall(r"`(\w+)`", ops)
    }
    ops = client.describe().ops
    assert set(listed) == {op.name for op in ops}
    for op in ops:
        text = sections[listed[op.name]] + sections["Rules for all ops"]
        if any(attr.name == "padding_algorithm" for attr in op.attrs):
            text += sections["Windows"]
        names = [op.name, *(name for attr in op.attrs for name in (attr.name, *attr.aliases))]
        names += [port.name for port in (*op.inputs[1:], *op.outputs[1:])]
        assert [name for name in names if f"`{name}`" not in text] == [], op.name


def test_train_digits(start_server, tmp_path):
    source = (ROOT / "examples/train_digits.cc").read_text()
    export = re.search(r'python -c "(.*)"', source)[1]
    subprocess.run([sys.executable, "-c", export], cwd=tmp_path, check=True)

    server = start_server()
    command = [server.program.with_name("train_digits"), tmp_path / "digits.bin", server.address]
    printed = subprocess.check_output(command, text=True)
    assert float(re.search(r"359 held-out digits: (.*)%", printed)[1]) >= 95

    # The weights alone are 40 kB, and there are hundreds of steps.
    assert server.metric("opwire_tensor_bytes_total", direction="sent") < 40_000
    assert server.metric("opwire_tensor_bytes_total", direction="received") < 2_000_000


def test_check_kernel_passes_a_right_kernel(server):
    script = ROOT / "examples/check_kernel.py"
    printed = subprocess.check_output(
        [sys.executable, script, "--address", server.address], text=True
    )
    assert printed.count(" ok\n") == 6


def test_check_kernel_names_a_wrong_gradient(client, capsys):
    def flipped(inputs, dy):
        y, dx, dw = check_kernel.depthwise_conv2d(inputs, dy)
        return y, dx, dw[..., ::-1]

    shapes = [(2, 4, 6, 6), (4, 1, 3, 3)]
    assert not check_kernel.check(client, flipped, "depthwise_conv2d", shapes, {"groups": 4})
    assert re.findall(r"\] (.*): .* WRONG", capsys.readouterr().out) == ["gradient 1"]
