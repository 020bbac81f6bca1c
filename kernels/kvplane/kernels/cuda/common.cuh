// Types that all kernels share.

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

typedef unsigned char Byte;
typedef unsigned short Half;  // float16, or bfloat16 if BFLOAT16
typedef long long Index;      // a pool has more than 2^32 elements
typedef unsigned long long Wide;

constexpr int VECTOR = 8;  // halves in a 128-bit access

struct alignas(16) Halves {
    unsigned words[VECTOR / 2];
};

struct alignas(16) Floats {
    float values[VECTOR];
    INLINE float &operator[](int i) { return values[i]; }
};

struct alignas(8) Fp8s {  // e4m3
    unsigned words[VECTOR / 4];
};

struct alignas(8) Pair {
    float low, high;
};

// The only way to global memory, so the emulator checks and counts every access.
template <class T> struct Global {
    T *start;

    INLINE bool given() const { return start != nullptr; }
    INLINE Global operator+(Index index) const { return {start + index}; }

    template <class As = T> INLINE As load(Index index) const {
        return read_global(reinterpret_cast<const As *>(start + index));
    }
    // This block's own, in a list that has one for each row of the grid.
    template <class Item> INLINE Item own() const {
        return load<Item>(blockIdx.y * sizeof(Item) / sizeof(T));
    }
    template <class As> INLINE void store(Index index, As value) const {
        write_global(reinterpret_cast<As *>(start + index), value);
    }
    INLINE void add_atomically(Index index, T value) const { add_global(start + index, value); }
};

INLINE Floats widened(Halves halves) {
    Floats floats;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) floats[i] = widen(halves.words[i / 2] >> i % 2 * 16);
    return floats;
}

INLINE Halves narrowed(Floats floats) {
    Halves halves;
#pragma unroll
    for (int i = 0; i < VECTOR; i += 2) halves.words[i / 2] = pack(floats[i], floats[i + 1]);
    return halves;
}

// The nearest code, with ties to even, up to 448. sm_80 and sm_86 have no instruction for this.
INLINE unsigned to_fp8(float x) {
    const float size = fminf(fabsf(x), 448);
    const unsigned bits = __float_as_uint(size);
    const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    const unsigned code = size < 1.0f / 64 ? __float2uint_rn(size * 512) : normal;
    return code | (__float_as_uint(x) >> 24 & 0x80);
}

INLINE Fp8s narrowed_to_fp8(Floats floats) {
    Fp8s fp8s = {};
#pragma unroll
    for (int i = 0; i < VECTOR; i++) fp8s.words[i / 4] |= to_fp8(floats[i]) << i % 4 * 8;
    return fp8s;
}

// Exact, but that the code of NaN becomes 480. The exponent and the mantissa move up to their
// places in a half, the sign moves further, and a product makes up for the exponent's bias.
INLINE Halves as_halves(Fp8s fp8s) {
    constexpr int SHIFT = BFLOAT16 ? 4 : 7;
    constexpr unsigned BIAS = BFLOAT16 ? 0x7b807b80 : 0x5c005c00;  // 2^120 or 2^8, twice
    Halves halves;
#pragma unroll
    for (int i = 0; i < VECTOR / 2; i++) {
        const unsigned two = __byte_perm(fp8s.words[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
        const unsigned small = (two << SHIFT) + (two & 0x00800080) * (256 - (1 << SHIFT));
        halves.words[i] = fma_pairs(small, BIAS, 0);
    }
    return halves;
}

INLINE float sum_of_squares(Floats x) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum += x[i] * x[i];
    return sum;
}

INLINE Floats scaled(Floats x, float factor, Floats weights) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) x[i] *= factor * weights[i];
    return x;
}

INLINE int lane_id() { return threadIdx.x % WARP; }

INLINE int own_column() { return (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR; }

// The shuffle proves to the compiler that branches on it do not split a warp.
INLINE int warp_id() { return __shfl_sync(ALL_LANES, int(threadIdx.x / WARP), 0); }

// The sum over each aligned run of LANES lanes.
template <int LANES> INLINE float sum_over(float value) {
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) value += __shfl_xor_sync(ALL_LANES, value, mask);
    return value;
}

INLINE float largest_in_warp(float value) {
#pragma unroll
    for (int mask = 1; mask < WARP; mask *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, mask));
    return value;
}

INLINE float times_sigmoid(float x, float z) {
    return __fdividef(x, 1 + power_of_two(-1.44269504f * z));
}

// Both are x * sigmoid(z), since (1 + tanh(z / 2)) / 2 is sigmoid(z).
INLINE float silu_or_gelu(float x, bool gelu) {
    return times_sigmoid(x, gelu ? x * (1.59576912f + 0.0713548163f * x * x) : x);
}
