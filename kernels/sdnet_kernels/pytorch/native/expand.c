// From a quantised matrix to a plain one.

#include "blocks.h"

void expand(const uint8_t *matrix, const float *multipliers, act *out, long rows, long depth, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++)
        for (long nth = 0; nth < depth / RUN; nth++)
            expand_run(matrix + row * (depth / BLOCK_VALUES) * BLOCK_BYTES, nth, multipliers[row], out + row * depth + nth * RUN);
}
