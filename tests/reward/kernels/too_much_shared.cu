// expect: launch_error: smem=
// launch: gemm grid=(cdiv(N, 16), cdiv(M, 16), 1) block=(16, 16, 1) smem=1000000
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] = dot(a, b, k, row, column, 0, k);
}
