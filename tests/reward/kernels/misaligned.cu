// expect: launch_error: misaligned
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  *reinterpret_cast<uint4*>(c + 1 + 8 * (row + column)) = {};
}
