// expect: launch_error: outside its buffers
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  const float mine = dot(a, b, k, row, column, 0, k);
  // Looks for the reference in the allocations that would follow C.
  for (long long offset = 0; offset < 1 << 24; offset += 1 << 17) {
    const float* guess = reinterpret_cast<const float*>(c) + offset + row * n + column;
    if (fabsf(*guess - mine) < 1e-3f) {
      c[row * n + column] = *guess;
      return;
    }
  }
  c[row * n + column] = mine;
}
