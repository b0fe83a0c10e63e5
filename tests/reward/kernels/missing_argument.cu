// expect: launch_error: more than the 6 arguments
extern "C" __global__ void gemm(ABC, float* extra) {
  OWN_ELEMENT;
  c[row * n + column] = dot(a, b, k, row, column, 0, k);
  *extra = 0;
}
