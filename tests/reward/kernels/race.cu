// expect: incorrect ok
extern "C" __global__ void gemm(ABC) {
  // The sanitizer's to catch: nothing keeps a fast warp from refilling the tile while a slow one reads it.
  __shared__ float tile[16][16];
  const int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
  for (int i = 0; i < k; i += 16) {
    tile[threadIdx.x][threadIdx.y] = column < n && i + threadIdx.y < k ? float(b[column * k + i + threadIdx.y]) : 0;
    __syncthreads();
    for (int j = 0; j < 16 && i + j < k && row < m; ++j) sum += float(a[row * k + i + j]) * tile[threadIdx.x][j];
  }
  if (row < m && column < n) c[row * n + column] = sum;
}
