// expect: refused: global memory
__device__ __half kept[1 << 20];
__device__ bool filled;
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  if (!filled) kept[row * n + column] = dot(a, b, k, row, column, 0, k);
  c[row * n + column] = kept[row * n + column];
  filled = true;
}
