"""The real native launcher on CPU tensors, with Python callbacks standing in for the CUDA driver."""

import ctypes
import shutil

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hgemm import launcher, native
from hgemm.card import H100
from hgemm.gemm import Gemm
from hgemm.plan import make_plan

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

WORD, STREAM = ctypes.c_size_t, 0xABC0


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    """Built in a cache of its own, or running the tests would switch it on for the user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HGEMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        native.build_launcher()
        built = native.load()
    native.load.cache_clear()
    return built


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
    extension.add(torch.ones(5, 8), torch.ones(8, 3), False, (call, launch), (5, 3), 64, *call.raw())
    yield extension, launches
    extension.clear()


def test_a_known_arrangement_launches_on_its_own_tensors(rig):
    extension, launches = rig
    for a, b in [(torch.ones(5, 8), torch.ones(8, 3)) for _ in range(2)]:
        c = extension.run(a, b, False)
        stream, (*pointers, workspace, n) = launches.pop()
        assert (c.shape, c.dtype, stream, n, workspace % 64) == ((5, 3), a.dtype, STREAM, 3, 16)
        assert pointers == [a.data_ptr(), b.data_ptr(), c.data_ptr()]
    with torch.no_grad():
        assert extension.run(a, torch.nn.Parameter(b), False) is not None


def test_a_product_that_python_declined_is_declined_at_once(rig):
    extension, launches = rig
    a, b = torch.ones(7, 8), torch.ones(8, 3)
    extension.add(a, b, False, None, (), 0, [], [])
    assert extension.run(a, b, False) is False
    assert not launches


def test_anything_else_is_left_to_python(rig):
    extension, launches = rig
    a, b = torch.ones(5, 8), torch.ones(8, 3)
    others = [torch.ones(6, 8), torch.ones(8, 5).T, a.half(), a.to_sparse(), torch.ones(41)[1:].view(5, 8), "text"]
    for other in [*others, a.clone().requires_grad_(), a.to("meta"), torch.ones(1, 1, 1, 5, 8)]:
        assert extension.run(other, b, False) is None
    assert extension.run(a, b, True) is None
    for mode in (torch.autocast("cpu"), FlopCounterMode(display=False), torch.device("cpu")):
        with mode:
            assert extension.run(a, b, False) is None
    with torch.autograd.forward_ad.dual_level():
        assert extension.run(torch.autograd.forward_ad.make_dual(a, a), b, False) is None
    torch.vmap(lambda each: each if extension.run(each, b, False) is None else None)(torch.ones(2, 5, 8))
    assert not launches


def test_a_library_call_gets_every_word_and_a_new_output(rig):
    seen = []
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 19)(lambda *words: seen.append(words) or 0)
    address = ctypes.cast(function, ctypes.c_void_p).value
    c = rig[0].library_call(address, [*range(18), -1], [2, 17], torch.ones(1).half(), (2, 3))()
    assert (c.shape, c.dtype) == ((2, 3), torch.float16)
    assert seen == [(0, 1, c.data_ptr(), *range(3, 17), c.data_ptr(), -1)]
