// What ptx.cuh and CUDA's built-in functions do, for the fibers of fibers.h.

#include <cmath>
#include <utility>

#define INLINE inline
#define KERNEL(threads, blocks) static void

using std::max;
using std::min;

namespace emulator {

template <class To, class From> To bits_as(From from) {
    To to;
    static_assert(sizeof to == sizeof from);
    memcpy(&to, &from, sizeof to);
    return to;
}

// Calls `visit` with the operands of all lanes, once all have come.
template <class Operands, class Visit> void across_warp(Operands &own, Visit) {
    const auto instruction = [](Thread *threads) {
        Operands *lanes[LANES];
        for (int i = 0; i < LANES; i++) lanes[i] = static_cast<Operands *>(threads[i].operands);
        Visit()(lanes);
    };
    meet_warp(instruction, &own);
}

static void require_all_lanes(unsigned mask) { require(mask == 0xffffffff, "a partial lane mask"); }

static unsigned short narrow(float x) {
    if (!BFLOAT16) return bits_as<unsigned short>(_Float16(x));
    const unsigned bits = bits_as<unsigned>(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties go to even
}

template <bool TRANSPOSED> void load_matrices(unsigned (&registers)[4], unsigned address) {
    struct Operands {
        unsigned *registers;
        unsigned short row[8];
    } own = {registers, {}};
    memcpy(own.row, shared_bytes(address, 16, 16), 16);
    across_warp(own, [](Operands **lanes) {
        for (int lane = 0; lane < LANES; lane++)
            for (int matrix = 0; matrix < 4; matrix++) {
                const auto element = [&](int i, int j) -> unsigned {
                    if (TRANSPOSED) std::swap(i, j);
                    return lanes[matrix * 8 + i]->row[j];
                };
                const int i = lane / 4, j = lane % 4 * 2;
                lanes[lane]->registers[matrix] = element(i, j) | element(i, j + 1) << 16;
            }
    });
}

}  // namespace emulator

inline void __syncthreads() { emulator::meet_block(); }
inline void __syncwarp() { emulator::meet_warp([](emulator::Thread *) {}, nullptr); }

template <class T> T __shfl_sync(unsigned mask, T value, int source) {
    emulator::require_all_lanes(mask);
    struct Operands {
        T value, result;
        int source;
    } own = {value, value, source};
    emulator::across_warp(own, [](Operands **lanes) {
        for (int i = 0; i < emulator::LANES; i++)
            lanes[i]->result = lanes[lanes[i]->source & 31]->value;
    });
    return own.result;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flipped) {
    return __shfl_sync(mask, value, threadIdx.x ^ flipped);
}

inline bool __any_sync(unsigned mask, bool own) {
    emulator::require_all_lanes(mask);
    emulator::across_warp(own, [](bool **lanes) {
        const bool any = std::any_of(lanes, lanes + emulator::LANES, [](bool *v) { return *v; });
        for (int i = 0; i < emulator::LANES; i++) *lanes[i] = any;
    });
    return own;
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits_as<float>(x); }
inline unsigned __float2uint_rn(float x) { return min(llrintf(x), 0xffffffffLL); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned word = 0;
    for (int i = 0; i < 4; i++) word |= (bytes >> (choices >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return word;
}
inline unsigned atomicAdd(unsigned *sum, unsigned x) { return std::exchange(*sum, *sum + x); }
inline float minus_infinity() { return -INFINITY; }
inline float power_of_two(float x) { return exp2f(x); }

inline unsigned shared_start() { return emulator::SHARED_START; }

template <class T> T &shared(unsigned address) {
    return *reinterpret_cast<T *>(emulator::shared_bytes(address, sizeof(T), alignof(T)));
}

template <int BYTES> const void *rows_after(const void *start, unsigned rows) {
    return static_cast<const char *>(start) + uint64_t(rows) * BYTES;
}

// What several lanes of a warp load together is read once.
template <class T> T read_global(const T *address) {
    emulator::check_global(address, sizeof(T), alignof(T));
    if (emulator::just_loaded.insert(address).second) emulator::launch->bytes_read += sizeof(T);
    return *address;
}

template <class T> void write_global(T *address, T value) {
    emulator::check_global(address, sizeof(T), alignof(T));
    *address = value;
}

inline void add_global(int *address, int value) {
    write_global(address, read_global(address) + value);
}

inline unsigned pack(float low, float high) {
    return emulator::narrow(low) | unsigned(emulator::narrow(high)) << 16;
}

inline float widen_float16(unsigned short bits) {
    static const std::vector<float> table = [] {  // the library's conversion is slow
        std::vector<float> all(1 << 16);
        for (int i = 0; i < 1 << 16; i++) all[i] = emulator::bits_as<_Float16, unsigned short>(i);
        return all;
    }();
    return table[bits];
}

inline float widen(unsigned short half) {
    return BFLOAT16 ? emulator::bits_as<float>(unsigned(half) << 16) : widen_float16(half);
}

__attribute__((noinline)) inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
    const auto of = [&](int i) { return double(widen(a >> i)) * widen(b >> i) + widen(c >> i); };
    return pack(of(0), of(16));
}

inline unsigned masked_xor(unsigned word, unsigned mask, unsigned flipped) {
    return (word & mask) ^ flipped;
}

inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Operands {
        float *c;
        const unsigned *a;
        unsigned b[2];
    } own = {c, a, {b0, b1}};
    emulator::across_warp(own, [](Operands **lanes) {
        float a[16][16], b[16][8], c[16][8] = {};
        for (int lane = 0; lane < emulator::LANES; lane++)
            for (int i = 0; i < 8; i++) {
                const int across = lane / 4, along = lane % 4 * 2 + i % 2, word = i / 2;
                const auto of = [&](const unsigned *w) { return widen(w[word] >> i % 2 * 16); };
                a[across + word % 2 * 8][along + word / 2 * 8] = of(lanes[lane]->a);
                if (word < 2) b[along + word * 8][across] = of(lanes[lane]->b);
            }
        for (int m = 0; m < 16; m++)
            for (int k = 0; k < 16; k++)
                for (int n = 0; n < 8; n++) c[m][n] += a[m][k] * b[k][n];
        for (int lane = 0; lane < emulator::LANES; lane++)
            for (int i = 0; i < 4; i++)
                lanes[lane]->c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    });
}

inline void load_matrices(unsigned (&r)[4], unsigned address) {
    emulator::load_matrices<false>(r, address);
}

inline void load_matrices_transposed(unsigned (&r)[4], unsigned address) {
    emulator::load_matrices<true>(r, address);
}

// A copy spoils its target at once and delivers as late as it may: the worst of both.
inline void start_copy(unsigned address, const void *source) {
    char *target = emulator::shared_bytes(address, 16, 16);
    emulator::Copy copy = {target, {}, emulator::self().closed_groups};
    emulator::check_global(source, 16, 16);
    emulator::launch->bytes_read += 16;
    memcpy(copy.bytes, source, 16);
    memset(copy.target, 0xff, 16);
    emulator::self().copies.push_back(copy);
}

inline void close_copy_group() { emulator::self().closed_groups++; }

template <int PENDING> void await_copies() {
    auto &copies = emulator::self().copies;
    const int first_pending = emulator::self().closed_groups - PENDING;
    for (; !copies.empty() && copies[0].group < first_pending; copies.pop_front())
        memcpy(copies[0].target, copies[0].bytes, 16);
}
