// Where a convolution's taps fall. An upsampled input is never built: it is `seen` at twice its size.

typedef struct {
    int channels, in_h, in_w, doubled, seen_h, seen_w, out_h, out_w, size, stride, top, left;
} Window;

#define WINDOW_ARGUMENTS \
    int channels, int in_h, int in_w, int doubled, int seen_h, int seen_w, int out_h, int out_w, int size, int stride, \
        int top, int left
#define OPEN_WINDOW \
    const Window window = {channels, in_h, in_w, doubled, seen_h, seen_w, out_h, out_w, size, stride, top, left}

// The index of a seen pixel's first channel, or -1 in the padding.
INLINE int pixel_at(Window w, int item, int y, int x) {
    const bool inside = (uint)y < (uint)w.seen_h && (uint)x < (uint)w.seen_w;
    return inside ? ((item * w.in_h + (y >> w.doubled)) * w.in_w + (x >> w.doubled)) * w.channels : -1;
}

// The x, y and batch item of an output pixel's first tap. Pixels are counted through the whole batch.
INLINE int3 corner_of(Window w, uint pixel) {
    const uint line = pixel / w.out_w, item = line / w.out_h;
    return (int3)((pixel - line * w.out_w) * w.stride - w.left, (line - item * w.out_h) * w.stride - w.top, item);
}

// As `pixel_at`, for one tap of an output pixel.
INLINE int tap_at(Window w, uint pixel, uint tap) {
    const int3 corner = corner_of(w, pixel);
    const uint tap_y = tap / w.size;
    return pixel_at(w, corner.z, corner.y + tap_y, corner.x + tap - tap_y * w.size);
}
