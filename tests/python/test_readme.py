"""Runs the README's commands and example as written, with the client installed from its wheel."""

import importlib.util
import os
import re
import shutil
import subprocess
import venv

import opwire
from support import ROOT

README = (ROOT / "README.md").read_text("utf-8")


def find_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


def find_commands():
    return [line for block in find_code_blocks("sh") for line in block.splitlines() if line]


def test_the_dev_commands_exist():
    """They build and test this tree, so a test cannot run them."""
    usage = subprocess.check_output([ROOT / "dev", "help"], text=True)
    names = {line.split()[1] for line in find_commands() if line.startswith("./dev ")}
    assert names
    assert names <= set(re.findall(r"^  (\S+)", usage, re.MULTILINE))


def test_the_other_commands_and_the_example_run(server, tmp_path):
    # setuptools writes beside the source, so pip builds the wheel from a copy.
    ignored = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT / "client/python", tmp_path / "client/python", ignore=ignored)
    prefix = tmp_path / "venv"
    venv.create(prefix, system_site_packages=True, with_pip=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "OPWIRE_ADDRESS": server.address,
        # The dependencies are this interpreter's, so nothing is downloaded.
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as build_isolation=False.
    }

    def run_command(*arguments):
        return subprocess.check_output(arguments, cwd=tmp_path, env=environment, text=True)

    outputs = {
        line: run_command("bash", "-ec", line)
        for line in find_commands()
        if not line.startswith("./dev ")
    }
    assert f"opwire {opwire.__version__} at {server.address}" in outputs["opwire status"]
    module_path = run_command("python", "-c", "import opwire; print(opwire.__file__)")
    assert module_path.startswith(str(prefix))

    device_example, example = find_code_blocks("python")
    if importlib.util.find_spec("torch"):
        assert float(run_command("python", "-c", device_example)) > 0
    output = run_command("python", "-c", example.replace("127.0.0.1:50051", server.address))
    assert output.startswith("(8, 16, 15, 15) ")
