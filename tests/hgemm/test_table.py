import json

import pytest

from hgemm.card import CARDS, H100
from hgemm.gemm import Gemm
from hgemm.schedules import parse_schedule
from hgemm.selection import choose
from hgemm.table import Entry, Table, table_for

SCHEDULE = parse_schedule("hopper m=128 n=128 k=64 swap=0 split=1 spread=0 cm=1 cn=1 group=0 stages=4 fixed=1")
TUNED = Gemm(2048, 1024, 1024)


def table(baseline_us=10.0):
    entries = {
        TUNED: Entry(SCHEDULE, "search", 8.0, baseline_us),
        Gemm(5, 5, 5): Entry("// é\n", "policy_source", 2, 3),
    }
    return Table(H100, entries)


def test_a_table_survives_saving(tmp_path):
    table().save(tmp_path / "table.json")
    assert Table.load(tmp_path / "table.json") == table()


def test_a_newer_or_damaged_table_is_refused(tmp_path):
    path, document = tmp_path / "table.json", json.loads(table().to_bytes())
    for text, words in [
        (json.dumps(document | {"version": 2}), "upgrade"),
        (json.dumps(document | {"version": "1"}), "as its version"),
        ("[]", "not a table"),
        ("{", "cannot read"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=words):
            Table.load(path)


def test_a_users_table_applies_to_its_own_card(tmp_path):
    table().save(path := tmp_path / "table.json")
    assert table_for(H100, [path]).entries[TUNED] == table().entries[TUNED]
    with pytest.warns(UserWarning, match="H100 80GB HBM3 is not used on NVIDIA A100"):
        assert not table_for(CARDS["a100"], [path]).entries


def test_the_better_kernel_is_kept():
    mine = table()
    mine.offer(TUNED, Entry("slower", "file", 7.0, 7.0))
    assert mine.entries[TUNED].kernel == SCHEDULE
    mine.offer(TUNED, Entry("faster", "file", 7.0, 10.0))
    assert mine.entries[TUNED].kernel == "faster"


def test_choosing():
    assert choose(TUNED, table(baseline_us=4)).kernel == SCHEDULE
    assert choose(Gemm(5, 5, 5), table()).kernel == "// é\n"
    near = Gemm(2000, 1024, 960)
    assert (choose(near, table()).kernel.m, choose(near, table()).kernel.fixed) == (128, 0)
    assert choose(near, table(baseline_us=4)).fallback
    assert choose(Gemm(2048, 1024, 1024, "bf16"), table()).kernel == SCHEDULE
    for gemm, words in [
        (Gemm(2048, 1024, 1023), "multiple of 8"),
        (Gemm(2048, 1024, 1000), "multiple of 64"),
        (Gemm(8, 8, 8), "no tuned shape is near"),
    ]:
        assert choose(gemm, table()).fallback
        assert words in choose(gemm, table()).reason
    assert "no table for NVIDIA A100" in str(choose(TUNED, Table(CARDS["a100"])))
