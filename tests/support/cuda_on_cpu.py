"""Run the CUDA source that CuPy generates from our kernels on the CPU, through g++.

Each CUDA thread is a coroutine that yields at __syncthreads, and array accesses are bounds-checked.
Odd blocks run their threads in reverse, so that a missing barrier gives wrong pixels.
"""

import ctypes
import subprocess

import numpy as np
from cupyx.jit import _compile, _cuda_types

PRELUDE = r"""
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <setjmp.h>
#include <tuple>
#include <ucontext.h>
#define __device__
#define __global__
#define __shared__ static
#define STD std
using std::isnan; using std::sqrt; using std::max; using std::min; using std::ptrdiff_t;
static struct { unsigned x; } threadIdx, blockIdx;
static long violation_count;
template <class T, int N, bool Contiguous, bool SmallIndex> struct CArray {
  T* data; long long size;
  T& operator[](long long i) const {
    static T dummy;
    if (i < 0 || i >= size) { violation_count++; return dummy; }
    return data[i];
  }
};
static double __dmul_rn(double x, double y) { return x * y; }
template <class T> T _floor_divide(T x, T y) { return x / y - (x % y != 0 && (x < 0) != (y < 0)); }

static jmp_buf scheduler, threads[1024];
static bool finished[1024];
static char stacks[1024][1 << 16];
static void __syncthreads() { if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1); }
static long long* launch_arguments;
static void call_kernel();
static void thread_main() {
  for (;;) { __syncthreads(); call_kernel(); finished[threadIdx.x] = true; }
}
static void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(threads[thread], 1);
}
static void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, thread_main, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}
extern "C" long launch(int blocks, int count, long long* arguments) {
  launch_arguments = arguments; violation_count = 0;
  for (int thread = 0; thread < count; thread++) start(thread);
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    std::memset(finished, 0, sizeof finished);
    for (long done = 0; done == 0;) {
      for (int i = 0; i < count; i++) resume(blockIdx.x % 2 ? count - 1 - i : i);
      done = std::count(finished, finished + count, true);
      if (done != 0 && done != count) return -1;  // some threads left while others wait
    }
  }
  return violation_count;
}
"""


def get_argument_types(tensors, scalars):
    arrays = [
        _cuda_types.CArray(str(tensor.dtype).removeprefix("torch."), 1, True, tensor.numel() < 2**31)
        for tensor in tensors
    ]
    return (*arrays, *[_cuda_types.int32] * len(scalars))


def transpile(kernel, types):
    return _compile.transpile(kernel._func, ['extern "C"', "__global__"], "cuda", types, _cuda_types.void)


class Emulator:
    """A replacement for `gpu.launch` that compiles each kernel into `directory` and runs it on the CPU."""

    def __init__(self, directory):
        self.directory, self.libraries = directory, {}

    def launch(self, kernel, blocks, tensors, scalars):
        from dalideg.kernels.gpu import THREADS

        assert blocks > 0 and all(tensor.is_contiguous() for tensor in tensors)
        assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in tensors)
        types = get_argument_types(tensors, scalars)
        if (kernel, types) not in self.libraries:
            self.libraries[kernel, types] = self._build(kernel, types, len(tensors))
        values = [value for tensor in tensors for value in (tensor.data_ptr(), tensor.numel())]
        packed = np.array([*values, *np.array(scalars, np.int32)], np.int64)
        violation_count = self.libraries[kernel, types].launch(
            blocks, THREADS, ctypes.c_void_p(packed.ctypes.data)
        )
        assert violation_count == 0, (
            "a divergent barrier" if violation_count < 0 else f"{violation_count} accesses out of bounds"
        )

    def _build(self, kernel, types, array_count):
        result = transpile(kernel, types)
        code = "\n".join(line for line in result.code.splitlines() if not line.startswith("#include"))
        arrays = [
            f"{{({types[i].child_type}*)launch_arguments[{2 * i}], launch_arguments[{2 * i + 1}]}}"
            for i in range(array_count)
        ]
        scalars = [f"(int)launch_arguments[{array_count + i}]" for i in range(array_count, len(types))]
        source = self.directory / f"{result.func_name}{len(self.libraries)}.cpp"
        call = f"static void call_kernel() {{ {result.func_name}({', '.join(arrays + scalars)}); }}"
        source.write_text(f"{PRELUDE}\n{code}\n{call}\n")
        library = source.with_suffix(".so")
        # Signed overflow and bad shifts are undefined in CUDA too, so they stop the tests.
        checks = ["-fsanitize=signed-integer-overflow,shift-exponent", "-fsanitize-undefined-trap-on-error"]
        flags = ["-std=c++20", "-O1", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", *checks]
        subprocess.run(["g++", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)
