// expect: ok
__device__ const int kOrder[4] = {2, 0, 3, 1};
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  float sum = 0;
  for (int i = 0; i < 4; ++i) sum += dot(a, b, k, row, column, kOrder[i] * k / 4, (kOrder[i] + 1) * k / 4);
  c[row * n + column] = sum;
}
