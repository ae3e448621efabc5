// The prelude for NVIDIA's tensor cores, from Ampere on. Every thread of the work-group must reach each of these but
// `copy_async`. A warp is 32 threads, and a chunk is 16 bytes, which are eight halves.
//
// A warp holds an 8x8 matrix as one pair of neighbours in each lane: those in row lane / 4, from column lane % 4 * 2 on.

#define OPEN_WARPS(threads)  // The tests' emulation declares its local memory here.
#define LOCAL_ADDRESS(chunks, at) ((uint)(size_t)(chunks) + (at) * 16)

// sums (16x8) += a (16x16) times b (16x8). The 8x8 parts of `a` go down first, and `sums` has two floats of each part.
#define multiply_matrices(sums, a, b0, b1) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"((sums)[0]), "+f"((sums)[1]), "+f"((sums)[2]), "+f"((sums)[3]) \
        : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"(b0), "r"(b1))

// Reads four 8x8 matrices from local memory. Each lane names the chunk that is row lane % 8 of matrix lane / 8.
#define LOAD_MATRICES(how, to, chunks, at) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"((to)[0]), "=r"((to)[1]), "=r"((to)[2]), "=r"((to)[3]) \
                 : "r"(LOCAL_ADDRESS(chunks, at)) \
                 : "memory")
#define load_matrices(to, chunks, at) LOAD_MATRICES("", to, chunks, at)
#define load_transposed(to, chunks, at) LOAD_MATRICES(".trans", to, chunks, at)

// Starts to copy a chunk into local memory, or writes zeros if it is not `wanted`. `commit_copies` closes a batch of
// copies, and `await_copies` waits until no more than `pending` of this thread's batches are under way.
#define copy_async(chunks, at, from, wanted) \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(LOCAL_ADDRESS(chunks, at)), \
                 "l"((ulong)(from)), "r"((wanted) ? 16 : 0) \
                 : "memory")
#define commit_copies() asm volatile("cp.async.commit_group;" ::: "memory")
#define await_copies(pending) asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory")

// The value of the lane whose number differs from this one's by the bits of `mask`.
static inline float exchange(float value, int mask) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+f"(value) : "r"(mask));
    return value;
}

static inline uint two_halves(float first, float second) {
    uint word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
}
