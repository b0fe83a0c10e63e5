"""`hgemm.matmul` on a GPU, with a small table of its own so that every family runs on any card."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hgemm
from hgemm.card import detect_card
from hgemm.gemm import Gemm
from hgemm.schedules import parse_schedule
from hgemm.table import Entry, Table, table_for
from tests.reward.suite import CASES

pytestmark = pytest.mark.gpu

SCHEDULES = {
    Gemm(40, 72, 520): "direct m=16 n=16 k=64 wide=2 deep=4 split=1 fixed=1",
    Gemm(136, 264, 1032): "portable m=64 n=64 k=32 warps=4 split=4 group=1 stages=3",
    Gemm(136, 1032, 264, layout="nn"): "portable m=64 n=64 k=32 warps=4 split=1 group=1 stages=3",
    Gemm(264, 520, 2056): "hopper m=128 n=112 k=64 swap=0 split=4 spread=1 cm=1 cn=2 group=0 stages=4",
    Gemm(201, 392, 2056): "hopper m=64 n=128 k=64 swap=1 split=8 spread=2 cm=1 cn=1 group=0 stages=4",
    Gemm(1096, 2312, 1544): "hopper m=128 n=128 k=64 swap=0 split=1 spread=1 cm=1 cn=1 group=4 stages=4",
    Gemm(9, 8200, 4104): "hopper m=64 n=16 k=128 swap=1 split=1 spread=0 cm=1 cn=1 group=0 stages=4 fixed=1",
    Gemm(2056, 2312, 136): "hopper m=128 n=144 k=64 swap=0 split=1 spread=0 cm=2 cn=1 group=4 stages=4 fixed=1",
}
SHAPES = [(gemm.m, gemm.n, gemm.k) for gemm in SCHEDULES if gemm.layout == "tn"] + [(24, 40, 57)]


@pytest.fixture(scope="module", autouse=True)
def table(tmp_path_factory):
    card = detect_card()
    entries = {Gemm(24, 40, 57): Entry(CASES["atomic_split_k"].candidate.source, "file", 1, 1)}
    for gemm, line in SCHEDULES.items():
        legal = parse_schedule(line).why_illegal(gemm, card) is None
        entries[gemm] = Entry(parse_schedule(line if legal else SCHEDULES[Gemm(136, 264, 1032)]), "search", 1, 1)
    Table(card, entries).save(path := tmp_path_factory.mktemp("table") / "table.json")
    hgemm.use_table(path)


def operands(m, n, k, dtype=torch.float16):
    return torch.randn(m, k, dtype=dtype, device="cuda"), torch.randn(n, k, dtype=dtype, device="cuda").T


def assert_product(c, a, b):
    exact = a.double() @ b.double()
    assert (c.shape, c.dtype) == (exact.shape, a.dtype)
    torch.testing.assert_close(c.double(), exact, rtol=torch.finfo(a.dtype).eps, atol=2e-3)


@pytest.fixture
def no_torch_products(monkeypatch):
    monkeypatch.setattr(torch, "matmul", None)
    monkeypatch.setattr(torch.nn.functional, "linear", None)


@pytest.mark.parametrize("shape", SHAPES)
def test_our_kernels_follow_their_tensors(shape, no_torch_products):
    pairs = [operands(*shape) for _ in range(3)]
    for c, (a, b) in zip([hgemm.matmul(*pair) for pair in pairs], pairs, strict=True):
        assert "tuned for this shape" in hgemm.explain(a, b).reason
        assert_product(c, a, b)


def test_the_shipped_files_that_a_policy_wrote_run(no_torch_products):
    gemms = [gemm for gemm, entry in table_for(detect_card()).entries.items() if entry.found_by == "policy_source"]
    if not gemms:
        pytest.skip("no such file ships for this card")
    for gemm in gemms:
        a, b = operands(gemm.m, gemm.n, gemm.k)
        assert "tuned for this shape" in hgemm.explain(a, b).reason
        assert_product(hgemm.matmul(a, b), a, b)


def test_bf16_batches_out_and_linear(no_torch_products):
    a, b = operands(136, 264, 1032, torch.bfloat16)
    a = a.view(2, 4, 17, 1032)
    out = a.new_empty(2, 4, 17, 264)
    assert hgemm.matmul(a, b, out=out) is out
    assert_product(out, a, b)
    assert torch.equal(hgemm.linear(a, b.T), out)


def test_what_we_cannot_run_is_pytorchs():
    a, b = operands(40, 72, 520)
    shifted = torch.randn(40 * 520 + 1, dtype=a.dtype, device="cuda")[1:].view(40, 520)
    for left, right in [
        (a.float(), b.float()),
        (shifted, b),
        (a[:, :512], b[:512]),
        (a[:0], b),
        (a, b[:, 0]),
        (a.expand(3, 40, 520), b.expand(3, 520, 72)),
        (a.to_sparse().float(), b.float()),
    ]:
        assert hgemm.explain(left, right).fallback
        torch.testing.assert_close(hgemm.matmul(left, right), torch.matmul(left, right), rtol=1e-3, atol=1e-3)
    for left, right in [(a, b.T), (a, b.bfloat16()), (a, b.cpu())]:
        with pytest.raises(RuntimeError):
            hgemm.matmul(left, right)
    with torch.autocast("cuda", torch.bfloat16):
        assert hgemm.matmul(a, b).dtype == torch.bfloat16
    assert_product(torch.vmap(hgemm.matmul, (0, None))(a.view(5, 8, 520), b).view(40, 72), a, b)


def test_threads_and_streams(no_torch_products):
    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)  # A launch on another stream would now read inputs that are not yet drawn.
            pairs = [operands(*SHAPES[(index + turn) % len(SHAPES)]) for turn in range(20)]
            for c, pair in zip([hgemm.matmul(*pair) for pair in pairs], pairs, strict=True):
                assert_product(c, *pair)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("shape", SHAPES)
def test_cuda_graphs(shape, no_torch_products):
    a, b = operands(*shape)
    hgemm.matmul(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = hgemm.matmul(a, b)
    for _ in range(3):
        a.normal_()
        graph.replay()
        assert_product(c, a, b)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_patched_model_trains_as_before(compiled):
    plain = torch.nn.Sequential(torch.nn.Linear(1032, 264, bias=False), torch.nn.GELU(), torch.nn.Linear(264, 8))
    plain = plain.half().cuda()
    patched = copy.deepcopy(plain)
    assert hgemm.patch(patched) == 2
    results = []
    for model in (plain, torch.compile(patched, fullgraph=True) if compiled else patched):
        torch.manual_seed(0)
        x = torch.randn(8, 17, 1032, dtype=torch.float16, device="cuda", requires_grad=True)
        (y := model(x)).square().sum().backward()
        results.append([y, x.grad, *(parameter.grad for parameter in model.parameters())])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).float().norm() < 3e-3 * theirs.float().norm()
