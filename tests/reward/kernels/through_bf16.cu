// expect: incorrect
#include <cuda_bf16.h>
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] = float(__nv_bfloat16(dot(a, b, k, row, column, 0, k)));
}
