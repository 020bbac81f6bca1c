// Types that all kernels share.

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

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
