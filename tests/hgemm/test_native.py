"""The real native launcher on CPU tensors, with a stand-in for the CUDA driver."""

import ctypes
import functools
import shutil
import threading
from contextlib import contextmanager

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hgemm
from hgemm import dispatch, launcher, native
from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.plan import make_plan
from tests.hgemm.stand_in_driver import STREAM, WORD, Driver

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture
def unbuilt(tmp_path):
    with fresh_install(tmp_path):
        yield


@contextmanager
def fresh_install(cache):
    """With a cache of its own, so that the user's is neither used nor changed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HGEMM_CACHE_DIR", str(cache))
        patch.delenv("HGEMM_NATIVE", raising=False)
        for name in ("load", "build_in_background"):
            patch.setattr(native, name, functools.cache(getattr(native, name).__wrapped__))
        yield


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    """Built as a user's is: by the first product, which does not wait for it."""
    with fresh_install(tmp_path_factory.mktemp("cache")), pytest.MonkeyPatch.context() as patch:
        real = {name: getattr(native, name) for name in ("load", "build_in_background")}
        driver = Driver().install(patch)
        for name, function in real.items():
            patch.setattr(native, name, function)
        hgemm.matmul(torch.ones(64, 64).half(), torch.ones(64, 64).half().T)
        assert len(driver.launches) == 1 and native.load() is None
        assert "hgemm-build" in [thread.name for thread in threading.enumerate()]
        native.settle()
        return native.load()


@pytest.fixture
def rig(extension, monkeypatch):
    """The extension with a route for [5,8] @ [8,3], and the launches that it makes as (stream, arguments)."""
    launches = []
    monkeypatch.setattr(launcher, "hot_calls", lambda: (None, None))
    line = "// launch: k grid=1 block=1 args=(A, B, C, WORKSPACE + 16, N)\n// workspace: 64"
    call = launcher.BoundCall(make_plan(line, Gemm(5, 3, 8), H100), [1], (0, 0, 0, 0))

    @ctypes.CFUNCTYPE(ctypes.c_int, WORD, WORD, ctypes.POINTER(ctypes.POINTER(WORD)), WORD)
    def launch(config, function, arguments, extra):
        stream = int(launcher.cuda.CUlaunchConfig(_ptr=config).hStream)
        launches.append((stream, [arguments[index][0] for index in range(5)]))
        return 0

    extension.connect(ctypes.cast(launch, ctypes.c_void_p).value, 0, lambda device: STREAM)
    extension.add(torch.ones(5, 8), torch.ones(8, 3), None, None, 0, (call, launch), (5, 3), 64, *call.raw())
    yield extension, launches
    extension.clear()


def test_a_known_arrangement_launches_on_its_own_tensors(rig):
    extension, launches = rig
    for a, b in [(torch.ones(5, 8), torch.ones(8, 3)) for _ in range(2)]:
        c = extension.run(a, b, None, None, 0)
        stream, (*pointers, workspace, n) = launches.pop()
        assert (c.shape, c.dtype, stream, n, workspace % 64) == ((5, 3), a.dtype, STREAM, 3, 16)
        assert pointers == [a.data_ptr(), b.data_ptr(), c.data_ptr()]
    with torch.no_grad():
        assert extension.run(a, torch.nn.Parameter(b), None, None, 0) is not None


def test_a_product_that_python_declined_is_declined_at_once(rig):
    extension, launches = rig
    a, b = torch.ones(7, 8), torch.ones(8, 3)
    extension.add(a, b, None, None, 0, None, (), 0, [], [])
    assert extension.run(a, b, None, None, 0) is False
    assert not launches


def test_anything_else_is_left_to_python(rig):
    extension, launches = rig
    a, b = torch.ones(5, 8), torch.ones(8, 3)
    others = [torch.ones(6, 8), torch.ones(8, 5).T, a.half(), a.to_sparse(), torch.ones(41)[1:].view(5, 8), "text"]
    for other in [*others, a.clone().requires_grad_(), a.to("meta"), torch.ones(1, 1, 1, 5, 8)]:
        assert extension.run(other, b, None, None, 0) is None
    assert extension.run(a, b, None, None, 1) is None
    for mode in (torch.autocast("cpu"), FlopCounterMode(display=False), torch.device("cpu")):
        with mode:
            assert extension.run(a, b, None, None, 0) is None
    with torch.autograd.forward_ad.dual_level():
        assert extension.run(torch.autograd.forward_ad.make_dual(a, a), b, None, None, 0) is None
    torch.vmap(lambda each: each if extension.run(each, b, None, None, 0) is None else None)(torch.ones(2, 5, 8))
    assert not launches


def test_a_library_call_gets_every_word_and_a_new_output(rig):
    seen = []
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 19)(lambda *words: seen.append(words) or 0)
    address = ctypes.cast(function, ctypes.c_void_p).value
    c = rig[0].library_call(address, [*range(18), -1], [2, 17], torch.ones(1).half(), (2, 3))()
    assert (c.shape, c.dtype) == ((2, 3), torch.float16)
    assert seen == [(0, 1, c.data_ptr(), *range(3, 17), c.data_ptr(), -1)]


@pytest.fixture
def quick(extension, driver, monkeypatch):
    """Calls something twice, the second time with the Python path out of reach, and gives the second result."""
    monkeypatch.setattr(native, "load", lambda: extension)

    def quick(call):
        call()
        with monkeypatch.context() as patch:
            patch.setattr("hgemm.functional.multiply", None)
            patch.setattr(dispatch, "multiply", None)
            return call()

    yield quick
    extension.clear()


def test_epilogues_and_the_operator_skip_python(quick, driver):
    def error(call, bias=False, residual=False):
        x, weight, d = (torch.randn(shape).half() / 4 for shape in ((64, 128), (512, 128), 512 if bias else (64, 512)))
        return (call(x, weight, d) - (x.float() @ weight.float().T + (bias or residual) * d)).abs().max()

    assert quick(lambda: error(hgemm.linear, bias=True)) < 0.01
    assert quick(lambda: error(lambda x, weight, d: hgemm.linear(x, weight, residual=d), residual=True)) < 0.01
    assert quick(lambda: error(lambda x, weight, d: torch.ops.hgemm.matmul(x, weight.T))) < 0.01
    assert [each.epilogue for each in driver.launches] == ["bias"] * 2 + ["residual"] * 2 + ["none"] * 2


def test_out_skips_python_unless_it_is_unfit(quick, driver):
    a, b = torch.randn(64, 64).half(), torch.randn(64, 64).half().T
    outs = [torch.empty_like(a) for _ in range(2)]
    turns = iter(outs)
    assert quick(lambda: hgemm.matmul(a, b, out=next(turns))) is outs[1]
    torch.testing.assert_close(outs[1], (a.float() @ b.float()).half())
    assert [each._version for each in outs] == [1, 1]
    for unfit in (a, b.T, torch.empty(64 * 64 + 1).half()[1:].view(64, 64), outs[0].T, outs[0].float(), outs[0][:8]):
        assert dispatch.run_native(a, b, None, unfit, 0) is None
    assert len(driver.launches) == 2


@pytest.mark.parametrize(("name", "value"), [("CXX", "no-such-compiler"), ("HGEMM_NATIVE", "0")])
def test_with_no_compiler_or_when_told_not_to_nothing_is_built(name, value, unbuilt, monkeypatch, tmp_path):
    monkeypatch.setenv(name, value)
    assert native.build_in_background() is None and native.load() is None
    assert not list(tmp_path.iterdir())


def test_a_failed_build_or_a_damaged_file_is_only_a_warning(unbuilt, monkeypatch):
    monkeypatch.setenv("CXX", "c++ --no-such-option")
    with pytest.warns(UserWarning, match="launches from Python.*no-such-option"):
        native.settle()
    native._library_path().write_text("torn")
    with pytest.warns(UserWarning, match="built again"):
        assert native.load() is None
