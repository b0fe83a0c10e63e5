// expect: launch_error: 1024 threads
// launch: gemm grid=(1, 1, 1) block=(64, 64, 1)
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] = dot(a, b, k, row, column, 0, k);
}
