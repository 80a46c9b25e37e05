import json
from pathlib import Path

import numpy as np
import pytest

from mdlm_megatron.cli import main
from mdlm_megatron.data.dataset import Dataset
from tests.data import sets


@pytest.mark.parametrize("kind", ["mds", "bin"])
def test_eval_gives_another_programs_tokens_the_bound_of_our_own(stored, capsys, kind):
    def evaluated(data):
        assert main(["eval", "run", "--data", str(data), "--split", "train", "--json", "run.device=cpu"]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    ours = Dataset("text", "train", 16)
    rows = sets.rows_of(ours.samples(range(len(ours))))
    foreign = sets.mds(Path("mds"), rows) if kind == "mds" else sets.megatron(Path("bin/web"), np.concatenate(rows))
    (expected, _), (found, notes) = evaluated("text"), evaluated(foreign)
    assert "names no tokenizer" in notes
    assert expected["bits_per_byte"] > 0
    assert found == expected | {"bits_per_byte": None, "iw_bits_per_byte": None}
    assert found["tokens"] == sum(map(len, rows))
