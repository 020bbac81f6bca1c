// Every instruction that plain C++ cannot say. The tests' emulator replaces this one file.

#define INLINE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void

#if BFLOAT16
#define HALF_TYPE "bf16"
#else
#define HALF_TYPE "f16"
#endif

extern __shared__ __align__(128) char shared_memory[];

// Shared memory has addresses of 32 bits.
INLINE unsigned shared_start() { return unsigned(__cvta_generic_to_shared(shared_memory)); }

template <class T> INLINE T &shared(unsigned address) {
    return *static_cast<T *>(__cvta_shared_to_generic(address));
}

// `start` plus `rows` times BYTES. The compiler spends four instructions on this if left to it.
template <int BYTES> INLINE const void *rows_after(const void *start, unsigned rows) {
    const void *address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(rows), "n"(BYTES), "l"(start));
    return address;
}

template <class T> INLINE T read_global(const T *address) { return *address; }
template <class T> INLINE void write_global(T *address, T value) { *address = value; }
INLINE void add_global(int *address, int value) { atomicAdd(address, value); }

INLINE float minus_infinity() { return __int_as_float(0xff800000); }

INLINE float power_of_two(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Two 16-bit numbers in a word. `low` is the one that comes first in memory.
INLINE unsigned pack(float low, float high) {
    unsigned word;
    asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

INLINE float widen_float16(unsigned short bits) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
}

INLINE float widen(unsigned short half) {
    return BFLOAT16 ? __uint_as_float(unsigned(half) << 16) : widen_float16(half);
}

// a * b + c in each half of a word, with subnormals.
// Before sm_90, bfloat16 has no plain sum or product.
INLINE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
    unsigned word;
    asm("fma.rn." HALF_TYPE "x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
    return word;
}

// (word & mask) ^ flipped. Of two constants, the compiler would make two instructions.
INLINE unsigned masked_xor(unsigned word, unsigned mask, unsigned flipped) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, %4;"
        : "=r"(result)
        : "r"(flipped), "r"(mask), "r"(word), "n"(0xf0 ^ (0xcc & 0xaa)));
    return result;
}

// c[16 x 8] += a[16 x 16] b[16 x 8], each spread over the warp.
INLINE void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices from shared memory. Lane i names row i % 8 of matrix i / 8.
INLINE void load_matrices(unsigned (&r)[4], unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
}

INLINE void load_matrices_transposed(unsigned (&r)[4], unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
}

// Start copying 16 bytes to shared memory.
INLINE void start_copy(unsigned address, const void *source) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                 :
                 : "r"(address), "l"(source)
                 : "memory");
}

INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for this thread's groups of copies, except the newest PENDING.
template <int PENDING> INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
