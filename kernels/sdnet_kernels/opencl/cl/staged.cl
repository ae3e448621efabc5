// Reads one value of a weight, in any type that a file holds value by value.

enum { FROM_F32, FROM_F16, FROM_BF16, FROM_F8E4M3, FROM_F8E5M2 };

INLINE float widen_f8(uint bits, int from) {
    const uint size = bits & 127;
    // Both kinds of byte become a float by moving their fields and correcting the exponent's bias.
    float value;
    if (from == FROM_F8E4M3)
        value = size == 127 ? NAN : size < 8 ? size * 0x1p-9f : as_float((size << 20) + (120u << 23));
    else
        value = size > 124    ? NAN
                : size == 124 ? INFINITY
                : size < 4    ? size * 0x1p-16f
                              : as_float((size << 21) + (112u << 23));
    return bits & 128 ? -value : value;
}

INLINE float staged_value(global const uchar *staged, int at, int from) {
    if (from == FROM_F32) return ((global const float *)staged)[at];
    if (from == FROM_F16) return get1_f16((global const half *)staged + at);
    if (from == FROM_BF16) return get1_bf16((global const ushort *)staged + at);
    return widen_f8(staged[at], from);
}
