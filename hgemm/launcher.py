"""Runs a plan. The judge and `hgemm.matmul` both launch through here, so what is timed is what ships."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

from hgemm.driver import call, cuda
from hgemm.gemm import ELEMENT_BYTES
from hgemm.plan import Argument, ImpossibleLaunchError, Launch, Plan, Pointer, TensorMap

_TENSOR_MAP_BYTES = 128
_PORTABLE_CLUSTER = 8
_Attribute = cuda.CUfunction_attribute


class Module:
    """A cubin loaded into the current context."""

    def __init__(self, cubin: bytes) -> None:
        self._handle = call(cuda.cuModuleLoadData, cubin)

    def function(self, launch: Launch) -> Any:
        """The kernel that `launch` names, checked against its arguments and allowed its resources."""
        function = call(cuda.cuModuleGetFunction, self._handle, launch.kernel.encode())
        _check_arguments(function, launch)
        most_threads = call(cuda.cuFuncGetAttribute, _Attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
        if math.prod(launch.block) > most_threads:
            raise ImpossibleLaunchError(
                f"{launch.kernel}: its registers or launch bounds allow {most_threads} threads, not {launch.block}"
            )
        dynamic = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if launch.shared_bytes > call(cuda.cuFuncGetAttribute, dynamic, function):
            call(cuda.cuFuncSetAttribute, function, dynamic, launch.shared_bytes)
        if math.prod(launch.cluster) > _PORTABLE_CLUSTER:
            call(cuda.cuFuncSetAttribute, function, _Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return function

    def variable(self, name: str) -> tuple[int, int]:
        """The address and size of a variable in global memory."""
        address, size = call(cuda.cuModuleGetGlobal, self._handle, name.encode())
        return int(address), int(size)

    def unload(self) -> None:
        call(cuda.cuModuleUnload, self._handle)


def _check_arguments(function: Any, launch: Launch) -> None:
    """A kernel may leave out trailing arguments. The driver would read any others from memory that is not theirs."""
    for index in range(len(launch.arguments) + 1):
        status, _, size = cuda.cuFuncGetParamInfo(function, index)
        if status != 0:
            return
        if index == len(launch.arguments):
            raise ImpossibleLaunchError(f"{launch.kernel} takes more than the {index} arguments of its launch line")
        argument = launch.arguments[index]
        sizes = {int: (4, 8), Pointer: (8,), TensorMap: (_TENSOR_MAP_BYTES,)}[type(argument)]
        if size not in sizes:
            raise ImpossibleLaunchError(
                f"{launch.kernel}: parameter {index + 1} has {size} bytes, "
                f"but the launch line passes a {sizes[0]}-byte {type(argument).__name__}"
            )


class BoundCall:
    """A plan with its addresses and stream filled in. Calling it enqueues the product."""

    def __init__(self, plan: Plan, functions: list[Any], addresses: Mapping[str, int], stream: int = 0) -> None:
        self._stream = cuda.CUstream(stream)
        self._clear = (addresses["WORKSPACE"], 0, plan.zeroed_bytes, self._stream) if plan.zeroed_bytes else None
        self._values: list[Any] = []  # The driver reads these through raw pointers.
        self._launches = [
            (self._config(launch), function, self._pack(launch.arguments, addresses))
            for launch, function in zip(plan.launches, functions, strict=True)
        ]

    def __call__(self) -> None:
        if self._clear:
            call(cuda.cuMemsetD8Async, *self._clear)
        for config, function, arguments in self._launches:
            call(cuda.cuLaunchKernelEx, config, function, arguments, 0)

    def _config(self, launch: Launch) -> Any:
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = self._stream
        if launch.cluster != (1, 1, 1):
            attribute = cuda.CUlaunchAttribute()
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            sizes = attribute.value.clusterDim
            sizes.x, sizes.y, sizes.z = launch.cluster
            config.attrs, config.numAttrs = [attribute], 1
        return config

    def _pack(self, arguments: tuple[Argument, ...], addresses: Mapping[str, int]) -> int:
        """The address of an array of pointers to the arguments. Little-endian, 8 bytes serve `int` and `long` alike."""
        pointers = (ctypes.c_void_p * max(1, len(arguments)))()
        for index, argument in enumerate(arguments):
            if isinstance(argument, TensorMap):
                value = _encode(argument, addresses[argument.start.buffer] + argument.start.offset)
                pointers[index] = value.getPtr()
            else:
                value = ctypes.c_int64(
                    addresses[argument.buffer] + argument.offset if isinstance(argument, Pointer) else argument
                )
                pointers[index] = ctypes.addressof(value)
            self._values.append(value)
        self._values.append(pointers)
        return ctypes.addressof(pointers)


def _encode(tensor: TensorMap, address: int) -> Any:
    (rows, columns), (box_rows, box_columns) = tensor.dims, tensor.box
    swizzle = f"{tensor.swizzle}B" if tensor.swizzle else "NONE"
    return call(
        cuda.cuTensorMapEncodeTiled,
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        [cuda.cuuint64_t(columns), cuda.cuuint64_t(rows)],
        [cuda.cuuint64_t(columns * ELEMENT_BYTES)],
        [cuda.cuuint32_t(box_columns), cuda.cuuint32_t(box_rows)],
        [cuda.cuuint32_t(1), cuda.cuuint32_t(1)],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle[f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"],
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
