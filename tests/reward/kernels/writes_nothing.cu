// expect: incorrect: NaN
extern "C" __global__ void gemm(ABC) {}
