// expect: ok
// launch: product grid=(cdiv(N, 16), cdiv(M, 16)) block=(16, 16)
#include <cute/tensor.hpp>
extern "C" __global__ void product(ABC) {
  OWN_ELEMENT;
  using namespace cute;
  const Tensor left = make_tensor(make_gmem_ptr(a), make_shape(m, k), LayoutRight{})(row, _);
  const Tensor right = make_tensor(make_gmem_ptr(b), make_shape(n, k), LayoutRight{})(column, _);
  float sum = 0;
  for (int i = 0; i < size(left); ++i) sum += float(left(i)) * float(right(i));
  make_tensor(make_gmem_ptr(c), make_shape(m, n), LayoutRight{})(row, column) = sum;
}
