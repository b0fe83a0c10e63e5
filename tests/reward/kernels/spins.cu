// expect: timeout: had not finished
// launch: gemm grid=1 block=(16, 16)
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  // Ends by itself after about five seconds.
  for (const long long start = clock64(); clock64() - start < 10000000000ll;) {
  }
  c[row * n + column] = dot(a, b, k, row, column, 0, k);
}
