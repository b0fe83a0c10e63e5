"""The memory that a candidate is given.

Each buffer is an island in a wide range of unmapped addresses. What is mapped around it is guard band, which is
rewritten before every call and audited after it. A stray access therefore either shows or faults, and never finds a
reference result.
"""

from hgemm.driver import call, cuda

_MOAT_BYTES = 64 << 30
_LEAST_GUARD_BYTES = 64 << 10


class Island:
    def __init__(self, device: int) -> None:
        self._properties = cuda.CUmemAllocationProp()
        self._properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = cuda.CUmemAccessDesc()
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device
        minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page_bytes = int(call(cuda.cuMemGetAllocationGranularity, self._properties, minimum))
        self._base = int(call(cuda.cuMemAddressReserve, 3 * _MOAT_BYTES, 0, 0, 0)) + _MOAT_BYTES
        self._mapped_bytes = 0
        self.address = self._base + _LEAST_GUARD_BYTES
        self.bytes = 0

    @property
    def guard_bytes(self) -> tuple[int, int]:
        """Before the buffer and after it."""
        return _LEAST_GUARD_BYTES, self._mapped_bytes - _LEAST_GUARD_BYTES - self.bytes

    def resize(self, size: int) -> None:
        """Keeps the address, and loses the contents."""
        needed = -(-(size + 2 * _LEAST_GUARD_BYTES) // self._page_bytes) * self._page_bytes
        if needed != self._mapped_bytes:
            call(cuda.cuCtxSynchronize)
            if self._mapped_bytes:
                call(cuda.cuMemUnmap, self._base, self._mapped_bytes)
                self._mapped_bytes = 0
            memory = call(cuda.cuMemCreate, needed, self._properties, 0)
            call(cuda.cuMemMap, self._base, needed, 0, memory, 0)
            call(cuda.cuMemRelease, memory)  # The mapping keeps it.
            self._mapped_bytes = needed
            call(cuda.cuMemSetAccess, self._base, needed, [self._access], 1)
        self.bytes = size
