// The instructions of mma_nvidia.cl in plain OpenCL C, for drivers without tensor cores. Lanes meet in local memory.

// Unrolled loops would repeat the barriers so often that PoCL took minutes to compile them.
#define EACH(i, count) _Pragma("nounroll") for (int i = 0; i < (count); i++)

#define OPEN_WARPS(threads) local uint posted[(threads) * 6]
#define EMULATED static inline __attribute__((always_inline))
#define LANE ((uint)get_local_id(0) % 32)
#define POST_OF(lane) (posted + ((uint)get_local_id(0) - LANE + (lane)) * 6)
#define MEET() barrier(CLK_LOCAL_MEM_FENCE)

#define multiply_matrices(sums, a, b0, b1) emulated_product(posted, sums, a, b0, b1)
EMULATED void emulated_product(local uint *posted, float *sums, const uint *a, uint b0, uint b1) {
    vstore4(vload4(0, a), 0, POST_OF(LANE));
    vstore2((uint2)(b0, b1), 2, POST_OF(LANE));
    MEET();
    float4 sum = vload4(0, sums);
    EACH(i, 4) {
        const float8 rows = vload_half8(0, (local const half *)POST_OF(LANE / 4 * 4 + i));
        const float4 left = vload_half4(2, (local const half *)POST_OF(LANE % 4 * 8 + i));
        const float4 right = vload_half4(2, (local const half *)POST_OF(LANE % 4 * 8 + 4 + i));
        sum += (float4)(dot(rows.s0145, left), dot(rows.s0145, right), dot(rows.s2367, left), dot(rows.s2367, right));
    }
    vstore4(sum, 0, sums);
    MEET();
}

#define load_matrices(to, chunks, at) emulated_load(posted, to, chunks, at, false)
#define load_transposed(to, chunks, at) emulated_load(posted, to, chunks, at, true)
EMULATED void emulated_load(local uint *posted, uint *to, local const uint4 *chunks, uint at, bool transposed) {
    *POST_OF(LANE) = at;
    MEET();
    EACH(matrix, 4) {
        to[matrix] = 0;
        EACH(i, 2) {
            const uint row = LANE / 4, column = LANE % 4 * 2 + i;
            local const ushort *line = (local const ushort *)(chunks + *POST_OF(8 * matrix + (transposed ? column : row)));
            to[matrix] |= (uint)line[transposed ? row : column] << 16 * i;
        }
    }
    MEET();
}

#define copy_async(chunks, at, from, wanted) ((chunks)[at] = (wanted) ? *(global const uint4 *)(from) : (uint4)0)
#define commit_copies()
#define await_copies(pending)

#define exchange(value, mask) emulated_exchange(posted, value, mask)
EMULATED float emulated_exchange(local uint *posted, float value, int mask) {
    *POST_OF(LANE) = as_uint(value);
    MEET();
    value = as_float(*POST_OF(LANE ^ mask));
    MEET();
    return value;
}

EMULATED uint two_halves(float first, float second) {
    uint word;
    vstore_half2_rte((float2)(first, second), 0, (half *)&word);
    return word;
}
