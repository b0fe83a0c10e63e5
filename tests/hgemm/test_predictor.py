"""The shipped predictor, against a replay of H100 timings on shapes that it was not fitted to."""

import json
from dataclasses import replace
from statistics import geometric_mean

import pytest

from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.selection import choose
from hgemm.shapes import read_shapes
from hgemm.table import Table, shipped_tables, table_for
from reward.replay import Replay

TABLE = table_for(H100)


def test_every_suite_shape_has_a_legal_kernel_of_its_own():
    assert set(TABLE.entries) >= set(read_shapes(["grid", "llm"]))
    for table in shipped_tables():
        assert set(table.entries) >= set(read_shapes(["llm"]))
        for gemm, entry in table.entries.items():
            beside = table.entries[replace(gemm, dtype="bf16")] if isinstance(entry.kernel, str) else entry
            assert beside.kernel.why_illegal(gemm, table.card) is None


def test_its_favourites_are_near_the_best_recorded_and_its_baseline_is_close():
    shares, errors = [], []
    for task, recorded in Replay.load("h100_validation").timings.items():
        predicted = {str(each): us for each, us in TABLE.predictor.schedules_us(task.gemm).items()}
        favourite = min(predicted.keys() & recorded.device_us.keys(), key=predicted.get)
        shares.append(min(recorded.device_us.values()) / recorded.device_us[favourite])
        ratio = TABLE.predictor.baseline_us(task.gemm) / recorded.baseline_us
        errors.append(max(ratio, 1 / ratio))
    print(f"\n{geometric_mean(shares):.3f} of the best; the baseline is off by {geometric_mean(errors):.3f}")
    assert geometric_mean(shares) > 0.92
    assert geometric_mean(errors) < 1.08


@pytest.mark.parametrize(
    ("gemm", "words"),
    [
        (Gemm(51, 248, 312), "predictor expects"),
        (Gemm(5, 40000, 4096), "shapes near"),
        (Gemm(512, 1000, 1024, layout="nn"), "shapes near"),
    ],
)
def test_it_is_asked_only_within_its_range(gemm, words):
    assert words in choose(gemm, TABLE).reason


def test_it_survives_saving_and_a_newer_one_is_refused(tmp_path):
    TABLE.save(path := tmp_path / "table.json")
    gemm = Gemm(51, 248, 312)
    assert Table.load(path).predictor.schedules_us(gemm) == TABLE.predictor.schedules_us(gemm)
    document = json.loads(path.read_text())
    document["predictor"]["version"] += 1
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="upgrade"):
        Table.load(path)
