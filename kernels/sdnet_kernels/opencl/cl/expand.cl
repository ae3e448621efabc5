// Expands a quantised matrix into panels. The host defines QUANT, BLOCK_VALUES and BLOCK_BYTES.
// Blocks are read as bytes, since most are not aligned to more than two.

#define RUN 32  // values of one row that are decoded together

typedef global const uchar *bytes;

#define HALF_AT(offset) vload_half(0, (global const half *)(block + (offset)))
#define EACH_VALUE(value) EACH(i, RUN) to[i] = (value)

// Each writes the `run`th 32 values of a block.
#define DECODER(name) INLINE void decode_##name(bytes block, int run, float *to)

// In the small types, byte i holds the values i and i + 16, and a word before them their fifth bits.
#define NIBBLE(start) (block[(start) + i % 16] >> i / 16 * 4 & 15)
#define FIFTH_BIT(start) ((block[(start) + i / 8] >> i % 8 & 1) << 4)

DECODER(q4_0) {
    const float d = HALF_AT(0);
    EACH_VALUE(d * (NIBBLE(2) - 8));
}

DECODER(q4_1) {
    const float d = HALF_AT(0), least = HALF_AT(2);
    EACH_VALUE(d * NIBBLE(4) + least);
}

DECODER(q5_0) {
    const float d = HALF_AT(0);
    EACH_VALUE(d * ((NIBBLE(6) | FIFTH_BIT(2)) - 16));
}

DECODER(q5_1) {
    const float d = HALF_AT(0), least = HALF_AT(2);
    EACH_VALUE(d * (NIBBLE(8) | FIFTH_BIT(4)) + least);
}

DECODER(q8_0) {
    const float d = HALF_AT(0);
    EACH_VALUE(d * (char)block[2 + i]);
}

// In the K types, 32 bytes hold one field of several runs: the run picks the bits, and the value the byte.
#define FIELD(start, bits) (block[(start) + run / (8 / (bits)) * RUN + i] >> run % (8 / (bits)) * (bits) & (1 << (bits)) - 1)

DECODER(q2_k) {
    const float d = HALF_AT(80), least = HALF_AT(82);
    const int scales[2] = {block[2 * run], block[2 * run + 1]};
    EACH_VALUE(d * (scales[i / 16] & 15) * FIELD(16, 2) - least * (scales[i / 16] >> 4));
}

DECODER(q3_k) {
    float scales[2];
    EACH(j, 2) {
        const int s = 2 * run + j;
        const int low = block[96 + s % 8] >> s / 8 * 4 & 15, high = block[104 + s % 4] >> s / 4 * 2 & 3;
        scales[j] = HALF_AT(108) * ((low | high << 4) - 32);
    }
    EACH_VALUE(scales[i / 16] * ((FIELD(32, 2) | FIELD(0, 1) << 2) - 4));
}

// A run's scale and minimum, from sixteen 6-bit numbers in twelve bytes.
INLINE float2 run_range(bytes block, int run) {
    const int a = block[4 + run % 4], b = block[8 + run % 4], c = block[12 + run % 4];
    const int scale = run < 4 ? a & 63 : (c & 15) | a >> 6 << 4, least = run < 4 ? b & 63 : c >> 4 | b >> 6 << 4;
    return (float2)(HALF_AT(0) * scale, HALF_AT(2) * least);
}

DECODER(q4_k) {
    const float2 range = run_range(block, run);
    EACH_VALUE(range.x * FIELD(16, 4) - range.y);
}

DECODER(q5_k) {
    const float2 range = run_range(block, run);
    EACH_VALUE(range.x * (FIELD(48, 4) | FIELD(16, 1) << 4) - range.y);
}

DECODER(q6_k) {
    const float scales[2] = {HALF_AT(208) * (char)block[192 + 2 * run], HALF_AT(208) * (char)block[193 + 2 * run]};
    bytes low = block + run / 4 * 64 + run % 2 * RUN;
    EACH_VALUE(scales[i / 16] * (((low[i] >> run / 2 % 2 * 4 & 15) | FIELD(128, 2) << 4) - 32));
}

#define byte_i8(p) ((float)(char)*(p))
#define byte_f8e4m3(p) staged_value(p, 0, FROM_F8E4M3)
#define byte_f8e5m2(p) staged_value(p, 0, FROM_F8E5M2)

// An item writes RUN rows of a panel, LANES columns wide. When `gated`, values and gates are interleaved.
kernel void expand(GRID, IN(codes), OUT(w), int scales_at, int rows, int depth, int gated) {
    TAKE_ITEM(item);
    READ(uchar, codes);
    WRITE(weight, w);
    global const float *scales = (global const float *)(codes + scales_at);
    const uint runs = CEIL_DIV(depth, RUN), across = PANEL / LANES;
    const int panel = item / across / runs, k0 = item / across % runs * RUN, part = item % across * LANES;
    float values[LANES][RUN];
    EACH(lane, LANES) {
        const int column = panel * PANEL + part + lane, inside = column < rows;
        const int row = !inside ? 0 : gated ? column / 2 + column % 2 * (rows / 2) : column;
        bytes block = codes + (row * (depth / BLOCK_VALUES) + k0 / BLOCK_VALUES) * BLOCK_BYTES;
        float *to = values[lane];
#if BLOCK_VALUES == 1
        EACH_VALUE(k0 + i < depth ? JOIN(byte_, QUANT)(block + i) : 0);
#else
        JOIN(decode_, QUANT)(block, k0 % BLOCK_VALUES / RUN, to);
#endif
        const float scale = scales[row];
        EACH_VALUE(inside ? to[i] * scale : 0);
    }
    w += (panel * runs * RUN + k0) * PANEL + part;
    EACH(i, RUN) {
        float lanes[LANES];
        EACH(lane, LANES) lanes[lane] = values[lane][i];
        JOIN(put_, WEIGHT)(w + i * PANEL, vec_from(0, lanes));
    }
}
