// The processor's arithmetic limit in f32 GFLOP/s, on all cores, with its widest fused multiply-add.
// cc -O2 -fopenmp -march=native -ffp-contract=fast fma_peak.c -o fma_peak && ./fma_peak
#include <omp.h>
#include <stdio.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
enum { CHAINS = 12, ROUNDS = 200000000 };
typedef float vector __attribute__((vector_size(4 * LANES)));
static volatile float source = 0.5f, sink;

int main(void) {
  double start = omp_get_wtime();
#pragma omp parallel
  {
    vector sum[CHAINS], factor = (vector){0} + source, addend = factor * 3;
    for (int i = 0; i < CHAINS; i++) sum[i] = factor + (float)i;
    for (long round = 0; round < ROUNDS; round++)
#pragma GCC unroll 12
      for (int i = 0; i < CHAINS; i++) sum[i] = sum[i] * factor + addend;
    for (int i = 0; i < CHAINS; i++) sink = sum[i][0];
  }
  double flops = (double)omp_get_max_threads() * ROUNDS * CHAINS * 2 * LANES;
  printf("{\"gflops\": %.0f}\n", flops / (omp_get_wtime() - start) / 1e9);
}
