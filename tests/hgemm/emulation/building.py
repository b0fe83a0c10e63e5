"""Turns candidates into a shared library for the host."""

import ctypes
import re
import subprocess
from pathlib import Path

import hgemm

HERE = Path(__file__).parent
INCLUDE = Path(hgemm.__file__).parent / "include"
FAMILIES = "".join(f"#include <hgemm/{name}.cuh>\n" for name in ("hopper", "portable", "direct"))
# Without -fno-gnu-unique, two libraries would share the static variables of templates.
FLAGS = ["-std=c++17", "-fPIC", "-w", "-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-fno-strict-aliasing", f"-I{HERE}"]

# The start of the call for each instruction. The first pattern that matches counts.
CALLS = {
    r"^$|^(prefetch|fence|setmaxnreg|createpolicy|wgmma\.fence)": "nothing(",
    r"cvt\.f32\.f16": "widen(",
    r"cvt\.rn\.(b?)f16x2": "pack({bf16}",
    r"ld\.global": "load(",
    r"st\.release": "release(",
    r"ld\.acquire": "acquire(",
    r"cp\.async\.cg": "copy(",
    r"cp\.async\.commit_group": "commit_copies(",
    r"cp\.async\.wait_group": "wait_for_copies(",
    r"m16n8k16\.row\.col\.f32": "mma({bf16}",
    r"m16n8k16\.row\.col\.f16": "mma_in_fp16(",
    r"movmatrix": "movmatrix(",
    r"ldmatrix": "ldmatrix({trans}",
    r"stmatrix": "stmatrix({trans}",
    r"wgmma\.commit_group": "wgmma_commit(",
    r"wgmma\.wait_group": "wgmma_wait(",
    r"elect\.sync": "elect(",
    r"mapa": "mapa(",
    r"bar\.sync ": "bar(true",
    r"bar\.arrive ": "bar(false",
    r"barrier\.cluster\.(arrive|wait)": "cluster_{0}(",
    r"^mbarrier\.(init|arrive)": "mbarrier_{0}(",
    r"mbarrier\.try_wait\.parity": "mbarrier_wait(",
    r"st\.async": "send(",
    r"bulk\.tensor.*multicast": "tma_multicast(",
    r"bulk\.tensor\.2d\.shared": "tma_load(",
    r"bulk\.tensor\.2d\.global": "tma_store(",
    r"bulk\.wait_group": "wait_for_stores(",
    r"griddepcontrol\.wait": "wait_for_kernel_ahead(",
    r"griddepcontrol\.launch_dependents": "admit_kernel_behind(",
}
NESTED = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"


def _wgmma(text, operands):
    """Its operands are taken by their numbers in the text, as these differ with its width."""

    def named(part):
        return [operands[int(number)] for number in re.findall(r"%(\d+)", part)]

    keep, n, listed, rest = re.search(r"keep, (%\d+).*m64n(\d+)k16.*\{(.*?)\}(.*)", text).groups()
    sums, (left, right, *turns) = named(listed), named(rest)
    assert len(sums) == int(n) // 2
    arguments = ", ".join([str(int("bf16" in text)), n, "sums", left, right, *named(keep), *turns])
    return f"{{ float* sums[] = {{&{', &'.join(sums)}}}; ptx::wgmma({arguments}); }}"


def _as_call(statement):
    text = "".join(re.findall(r'"([^"]*)"', statement[1]))
    operands = re.findall(rf'"[=+]?[rlfhn]"\s*({NESTED})', statement[2])
    if "wgmma.mma_async" in text:
        return _wgmma(text, operands)
    for pattern, call in CALLS.items():
        if match := re.search(pattern, text):
            start = call.format(*match.groups(), bf16=int("bf16" in text), trans=int(".trans" in text))
            return f"ptx::{', '.join([start, *operands]).replace('(, ', '(', 1)});"
    raise NotImplementedError(f"the emulation lacks `{text}`")


def _for_the_host(code):
    code = re.sub(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)([^;]*)\);', _as_call, code)
    code = re.sub(r"extern __shared__ __align__\(\d+\) unsigned char (\w+)\[\];", r"auto* \1 = dynamic_shared();", code)
    variable = r"using T\2 = \1\3; T\2& \2 = *(T\2*)static_shared(__LINE__, sizeof(T\2));"
    return re.sub(r"__shared__ (\w+) (\w+)(.*);", variable, code)


def _compiler(*arguments, text=None):
    done = subprocess.run(["g++", *FLAGS, *arguments], input=text, text=True, capture_output=True)
    assert not done.returncode, done.stderr[:3000]
    return done.stdout


def _headers():
    return _compiler("-E", "-P", f"-I{INCLUDE}", "-x", "c++", "-", text=FAMILIES)


def build_runtime(folder):
    _compiler("-O2", "-shared", HERE / "threads.cpp", HERE / "instructions.cpp", "-o", folder / "runtime.so")
    return folder / "runtime.so"


def build(sources, runtime, path):
    """Kernel NAME of source number I becomes the function NAME_I."""
    parts = ['#include "device.h"', _for_the_host(_headers())]
    for place, source in enumerate(sources):
        parts += [f"namespace file{place} {{", re.sub('#include.*|extern "C"', "", source), "}"]
        for name in re.findall(r"// launch: (\w+)", source):
            parts.append(f'extern "C" void {name}_{place}(void** given) {{ call(file{place}::{name}, given); }}')
    _compiler("-shared", "-x", "c++", "-", "-x", "none", runtime, "-o", path, text="\n".join(parts))
    return ctypes.CDLL(str(path))
