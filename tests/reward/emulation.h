// Enough of CUDA to run a plain kernel on the host. A block's threads are coroutines that take turns, each running to
// its next barrier or shuffle. That is right where a block's threads reach barriers alike, and a warp's shuffles.
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __shared__ static

using __half = _Float16;

struct Index {
  unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

static jmp_buf scheduler, threads[1024];
static char stacks[1024][16384];
static bool started[1024], finished[1024];
static unsigned current;
static void (*body)(const long long*);
static const long long* arguments;

static void __syncthreads() {
  if (!_setjmp(threads[current])) _longjmp(scheduler, 1);
}

static float __shfl_xor_sync(unsigned, float value, int distance) {
  static float offered[1024];
  offered[current] = value;
  __syncthreads();
  value = offered[current ^ distance];
  __syncthreads();
  return value;
}

// A context only gives a thread its stack. Switching by one would cost a system call each time.
static void resume() {
  if (_setjmp(scheduler)) return;
  if (std::exchange(started[current], true)) _longjmp(threads[current], 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[current], 0, sizeof(stacks[current])};
  void (*serve)() = [] {
    for (;; __syncthreads()) body(arguments), finished[current] = true;
  };
  makecontext(&context, serve, 0);
  setcontext(&context);
}

static void run_block() {
  for (bool& done : finished) done = false;
  for (bool any = true; std::exchange(any, false);) {
    for (current = 0; current < blockDim.x * blockDim.y * blockDim.z; ++current) {
      if (finished[current]) continue;
      threadIdx = {current % blockDim.x, current / blockDim.x % blockDim.y, current / blockDim.x / blockDim.y};
      resume();
      any = true;
    }
  }
}

template <class... Parameters, size_t... kPlaces>
void call(void (*kernel)(Parameters...), const long long* values, std::index_sequence<kPlaces...>) {
  kernel((Parameters)values[kPlaces]...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), const long long* values) {
  call(kernel, values, std::index_sequence_for<Parameters...>{});
}

// `values` holds the grid, the block, and then the kernel's arguments.
static void launch(void (*kernel)(const long long*), const long long* values) {
  auto index = [&](int at) { return Index{unsigned(values[at]), unsigned(values[at + 1]), unsigned(values[at + 2])}; };
  gridDim = index(0), blockDim = index(3), body = kernel, arguments = values + 6;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
}
