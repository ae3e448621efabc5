// Uses every instruction of a tensor-core prelude, to see whether the driver runs them rightly. It squares a 16x16
// matrix of halves, and writes the left half of the result with neighbouring pairs of columns swapped.

kernel GROUP_OF(32) void mma_trial(GRID, IN(matrix), OUT(out)) {
    local uint4 chunks[32];
    OPEN_WARPS(32);
    READ(uint4, matrix);
    WRITE(uint, out);
    const uint lane = get_local_id(0), own = lane % 16 * 2 + lane / 16;
    copy_async(chunks, lane, matrix + lane, true);
    commit_copies();
    await_copies(0);
    SYNC();
    uint a[4], b[4];
    float sums[4] = {0, 0, 0, 0};
    load_matrices(a, chunks, own);
    load_transposed(b, chunks, own);
    multiply_matrices(sums, a, b[0], b[1]);
    EACH(i, 4) sums[i] = exchange(sums[i], 1);
    EACH(i, 2) out[32 * i + lane] = two_halves(sums[2 * i], sums[2 * i + 1]);
}
