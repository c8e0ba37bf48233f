// Prints this machine's f32 multiply-add peak in GFLOP/s. roofline.py builds and runs it.
#include <omp.h>

#include <algorithm>
#include <cstdio>

#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));

int main() {
  constexpr int kSums = 12, kSteps = 2'000'000;
  double best = 1e9;
  for (int round = 0; round < 100; round++) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      const Vec factor = Vec{} + 0.5f;
      Vec sums[kSums] = {};
      const auto hide = [&] { asm volatile("" : : "r"(sums) : "memory"); };  // or the sums are merged, or dropped
      hide();
      for (int step = 0; step < kSteps; step++) {
#pragma GCC unroll 12
        for (int i = 0; i < kSums; i++) sums[i] = sums[i] * factor + factor;
      }
      hide();
    }
    best = std::min(best, omp_get_wtime() - start);
  }
  std::printf("%f\n", 2e-9 * kLanes * kSums * kSteps * omp_get_max_threads() / best);
}
