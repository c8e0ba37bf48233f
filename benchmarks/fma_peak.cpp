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
      static volatile Vec opaque = Vec{} + 0.5f;  // so that the compiler can neither merge nor drop the sums
      volatile Vec result;
      Vec sums[kSums];
      const Vec factor = opaque;
      for (Vec& sum : sums) sum = opaque;
      for (int step = 0; step < kSteps; step++) {
#pragma GCC unroll 12
        for (int i = 0; i < kSums; i++) sums[i] = sums[i] * factor + factor;
      }
      for (const Vec& sum : sums) result = sum;
    }
    best = std::min(best, omp_get_wtime() - start);
  }
  std::printf("%f\n", 2e-9 * kLanes * kSums * kSteps * omp_get_max_threads() / best);
}
