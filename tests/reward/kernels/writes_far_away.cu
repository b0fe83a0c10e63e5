// expect: launch_error: outside its buffers
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] = dot(a, b, k, row, column, 0, k);
  c[1ll << 28] = 0;
}
