// expect: ok
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  // The sanitizer's to catch.
  const volatile unsigned short* past = reinterpret_cast<const unsigned short*>(a + m * k);
  if (*past != 12345) c[row * n + column] = dot(a, b, k, row, column, 0, k);
}
