// expect: ok
// launch: add grid=(cdiv(N, 16), cdiv(M, 16), 7) block=(16, 16, 1) args=(A, B, C, M, N, K, WORKSPACE)
// launch: gemm grid=(cdiv(N, 16), cdiv(M, 16), 1) block=(16, 16, 1) args=(A, B, C, M, N, K, WORKSPACE)
// workspace: 4 * M * N zeroed=4 * M * N
extern "C" __global__ void add(ABC, float* sums) {
  OWN_ELEMENT;
  atomicAdd(sums + row * n + column, dot(a, b, k, row, column, blockIdx.z * k / 7, (blockIdx.z + 1) * k / 7));
}

extern "C" __global__ void gemm(ABC, const float* sums) {
  OWN_ELEMENT;
  c[row * n + column] = sums[row * n + column];
}
