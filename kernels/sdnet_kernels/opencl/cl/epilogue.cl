// What follows a product: activation(sum + bias + shift) + residual.
// ACTIVATED and GATED say whether the program holds the code for activations and for GEGLU.

typedef struct {
    global act *out;
    global const float *bias;
    global const act *shift, *residual;
    int width, first_row, item_rows, shift_start, shift_step, activation, has_bias, has_residual, gated;
} Epilogue;

// `width` counts the stored channels. A `shift_start` below zero means no shift.
#define EPILOGUE_ARGUMENTS \
    OUT(out), IN(bias), IN(shift), IN(residual), int width, int first_row, int item_rows, int shift_start, \
        int shift_step, int activation, int has_bias, int has_residual, int gated
#define OPEN_EPILOGUE \
    WRITE(act, out); \
    READ(float, bias); \
    READ(act, shift); \
    READ(act, residual); \
    const Epilogue epilogue = {out,         bias,       shift,      residual, width,        first_row, item_rows, \
                               shift_start, shift_step, activation, has_bias, has_residual, gated}

#if GATED
#if LANES == 4
#define put_lower_f32(p, v) (*(global float2 *)(p) = (v).lo)
#if HALF_TYPES
#define put_lower_f16(p, v) (*(global uint *)(p) = pack((v).lo))
#else
#define put_lower_f16(p, v) vstorea_half2_rte((v).lo, 0, p)
#endif
#else
#define put_lower_f32(p, v) (*(global float8 *)(p) = (v).lo)
#define put_lower_f16(p, v) vstorea_half8_rte((v).lo, 0, p)
#endif

// The weights' columns alternate between value and gate, so a vector of sums gives half a vector of results.
INLINE void finish_gated(Epilogue e, int row, int column, vec sum) {
    const int at = row * e.width + column / 2, count = e.width - column / 2;
    vec result = (vec)(sum.even, sum.even) * gelu((vec)(sum.odd, sum.odd));
    if (WHOLE || (count >= LANES / 2 && at % (LANES / 2) == 0 && !e.has_residual)) {
        JOIN(put_lower_, ACT)(e.out + at, result);
        return;
    }
    if (e.has_residual) result += load(e.residual, at, min(count, LANES / 2));
    store(e.out, at, min(count, LANES / 2), result);
}
#endif

INLINE void finish(Epilogue e, int row, int column, vec sum) {
    row += e.first_row;
    if (e.has_bias) sum += fetch_f32(e.bias + column);
#if GATED
    if (e.gated) {
        finish_gated(e, row, column, sum);
        return;
    }
#endif
    const int at = row * e.width + column, count = e.width - column;
    if (e.shift_start >= 0)
        sum += load(e.shift, (uint)row / e.item_rows * e.shift_step + e.shift_start + column, count);
#if ACTIVATED
    sum = activate(sum, e.activation);
#endif
    if (e.has_residual) sum += load(e.residual, at, count);
    store(e.out, at, count, sum);
}

// All product kernels take these. They multiply `rows` x `depth` of x by `depth` x `columns` of w, once for each
// slice. Slices are either parts of the depth (`slice_depth` > 0) or separate matrices, `x_step` and `w_step` apart.
// With `plain`, the sums go to `out` in f32 as [slice][row][plain], and there is no epilogue.
#define PRODUCT_ARGUMENTS \
    int rows, int columns, int depth, int panel_depth, int slice_depth, int x_step, int w_step, int plain, \
        WINDOW_ARGUMENTS, EPILOGUE_ARGUMENTS
#define DEPTH_BEGIN(slice) ((slice) * slice_depth)
#define DEPTH_END(slice) (slice_depth ? min(depth, ((slice) + 1) * slice_depth) : depth)
#define PUT_PLAIN(slice, row, column, sum) \
    put_f32((global float *)out + ((slice) * rows + (row)) * plain + (column), sum)

// This is `finish` for whole vectors, a stage at a time over all of a thread's `results`, so that the loads of a stage
// are in flight together. The kernel defines RESULT_ROWS, RESULT_VECTORS, RESULT_ROW(m) and RESULT_COLUMN(n).
#define RESULT results[m][n]
#define EACH_RESULT(action) \
    EACH(m, RESULT_ROWS) \
        EACH(n, RESULT_VECTORS) { \
            const int own_row = RESULT_ROW(m), own_column = RESULT_COLUMN(n); \
            const int row = min(own_row, rows - 1) + first_row, column = min(own_column, (columns - 1) & ~3); \
            const bool inside = own_row < rows && own_column < columns; \
            action; \
        }
#if GATED
#define STORE_RESULTS EACH_RESULT(if (inside) finish_gated(epilogue, row, column, RESULT))
#else
#define STORE_RESULTS \
    if (shift_start >= 0) \
        EACH_RESULT(RESULT += get_act(shift + (uint)row / item_rows * shift_step + shift_start + column)) \
    if (ACTIVATED) EACH_RESULT(RESULT = activate(RESULT, activation)) \
    if (has_residual) EACH_RESULT(RESULT += get_act(residual + row * width + column)) \
    EACH_RESULT(if (inside) put_act(out + row * width + column, RESULT))
#endif
#define FINISH_RESULTS \
    OPEN_EPILOGUE; \
    if (plain) { \
        EACH_RESULT(if (inside) PUT_PLAIN(slice, own_row, own_column, RESULT)) \
        return; \
    } \
    if (has_bias) EACH_RESULT(RESULT += fetch_f32(bias + column)) \
    STORE_RESULTS
