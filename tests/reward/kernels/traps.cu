// expect: launch_error: trap
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  __trap();
}
