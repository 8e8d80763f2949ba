"""PyTorch's OpInfo database on the device: a seeded sample, or with OPWIRE_ALL_OPS=1 all of it.

opinfo_expected.txt lists every entry that does not run on the server alone. An entry that does
better than it says fails too. `python tests/python/opinfo.py` writes that file.
"""

import os
import random

import pytest

import opwire

pytest.importorskip("torch")
pytest.importorskip("expecttest")
import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")
EXPECTED = opinfo.read_expected()
CASES = [(name, dtype) for name in opinfo.ENTRIES for dtype in opinfo.list_dtypes(name)]
SAMPLE = CASES if os.environ.get("OPWIRE_ALL_OPS") else random.Random(0).sample(CASES, 300)


@pytest.mark.parametrize(("name", "dtype"), SAMPLE)
def test_an_entry_gives_the_expected_verdict(client, name, dtype):
    opwire.torch.connect(client)
    verdict, detail = opinfo.check_entry(name, dtype)
    assert verdict == EXPECTED.get((name, dtype), "server"), detail


def test_the_expected_verdicts_meet_the_targets():
    verdicts = [EXPECTED.get(case, "server") for case in CASES if case[1] == "f32"]
    assert "wrong" not in verdicts
    count = len(verdicts) - verdicts.count("skipped")
    assert verdicts.count("server") >= 0.75 * count
    assert verdicts.count("server") + verdicts.count("fallback") >= 0.95 * count
