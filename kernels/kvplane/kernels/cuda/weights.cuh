// Turns the codes of a tile into 16-bit weights, two at a time. tiling.py describes the tiles.
//
// A code's bits are put into a 16-bit number that needs no conversion, and one exact operation
// makes that the code's value. A second scales it, and is the only one that rounds.

constexpr int BAND = 32, QUAD = 4;
constexpr int RUN_BYTES = 16, RUNS = 4;  // of a row in a tile
constexpr int STORED_BITS = CODE_BITS < 8 ? 4 : CODE_BITS;  // Any others are among the details.
constexpr int RUN = RUN_BYTES * 8 / STORED_BITS, TILE_INPUTS = RUNS * RUN;
constexpr int RUN_VECTORS = RUN / VECTOR;
constexpr int CODE_BYTES = BAND * RUNS * RUN_BYTES;  // of a tile

constexpr int MANTISSA = BFLOAT16 ? 7 : 10, BIAS = BFLOAT16 ? 127 : 15;
constexpr unsigned BOTH = 0x10001, SIGNS = 0x80008000;

// 2^exponent + more in both halves of a word, where that is exact.
constexpr unsigned both(int exponent, unsigned more = 0) {
    const unsigned fraction = more ? (more << MANTISSA) >> exponent : 0;
    return (((BIAS + exponent) << MANTISSA) + fraction) * BOTH;
}

struct Float16 {
    unsigned short bits;
    INLINE operator float() const { return widen_float16(bits); }
};

struct BFloat16 {
    unsigned short bits;
    INLINE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

struct Float8 {
    Byte bits;
    INLINE operator float() const {
        return 256 * widen_float16((bits & 0x80) << 8 | (bits & 0x7f) << 7);
    }
};

// An item for each row of a quad.
template <class T> struct alignas(QUAD * sizeof(T)) Quad {
    T items[QUAD];
    INLINE T &operator[](int row) { return items[row]; }
    INLINE T operator[](int row) const { return items[row]; }
};

// One plane of a tile's details. The module's constants name those that the format has.
template <class T, int SPAN, int OFFSET> struct Plane {
    template <class As = T, class Memory>
    static INLINE Quad<As> at(Memory details, int quad, unsigned input) {
        const int item = quad * (TILE_INPUTS / SPAN) + input / SPAN;
        return details.template load<Quad<As>>(OFFSET + item * sizeof(Quad<As>));
    }
};

// A vector's codes, of one row.
struct Codes {
    unsigned words[VECTOR * STORED_BITS / 32];
};

// Where a run's codes start, counted from its band's.
INLINE int run_offset(int tiles, int tile, int quad, int row, int run) {
    if (WHOLE_ROWS) return (((quad * QUAD + row) * tiles + tile) * RUNS + run) * RUN_BYTES;
    return tile * CODE_BYTES + (row * WARP + quad * RUNS + run) * RUN_BYTES;
}

INLINE unsigned shifted_left(unsigned word, int by) { return by < 0 ? word >> -by : word << by; }

// The exact values of a vector's codes number 2 * pair and 2 * pair + 1. Integers count from the
// middle of their range.
INLINE unsigned values_of(Codes codes, unsigned high_bits, int pair) {
#if CODE_BITS == 16  // Weights that are not quantised are their own codes.
    return codes.words[pair];
#else
    // Each code, or its low 4 bits, is at the bottom of a half.
#if CODE_BITS == 8
    const unsigned low = __byte_perm(codes.words[pair / 2], 0, pair % 2 ? 0x4342 : 0x4140);
#else
    const unsigned low = codes.words[0] >> 4 * pair;
#endif
#if INTEGER_CODES
    constexpr unsigned WHOLE = both(MANTISSA);  // from here on, the mantissa counts in ones
    if constexpr (CODE_BITS <= MANTISSA) {
        unsigned raised = masked_xor(low, (CODE_BITS == 8 ? 0xff : 0xf) * BOTH, WHOLE);
#ifdef HIGH_BITS
        const unsigned high = shifted_left(high_bits, 4 - pair * (CODE_BITS - 4));
        raised = masked_xor(high, ((1 << CODE_BITS) - 16) * BOTH, raised);
#endif
        return fma_pairs(raised, both(0), both(MANTISSA, 1 << (CODE_BITS - 1)) | SIGNS);
    } else {
        // The eighth bit does not fit bfloat16. It is in the exponent of what is taken off, which
        // is 128 if the bit is set and 256 if not.
        const unsigned taken = masked_xor(low, 0x80 * BOTH, both(MANTISSA + 1) | SIGNS);
        return fma_pairs(masked_xor(low, 0x7f * BOTH, WHOLE), both(0), taken);
    }
#else
    // With the mantissas' tops in line, only the exponents' biases differ. So it is for subnormals.
    constexpr int CODE_MANTISSA = CODE_BITS == 8 ? 3 : 1, CODE_BIAS = CODE_BITS == 8 ? 7 : 1;
    const unsigned magnitudes = low & ((1 << (CODE_BITS - 1)) - 1) * BOTH;
    const unsigned signs = low << (16 - CODE_BITS) & SIGNS;
    return fma_pairs(magnitudes << (MANTISSA - CODE_MANTISSA) | signs, both(BIAS - CODE_BIAS), 0);
#endif
#endif
}

// Dequantises a quad's rows, each divided by its row scale. An input counts from the tile's first.
struct Dequantiser {
    Quad<float> inverses;
    Quad<unsigned> factors = {}, offsets = {}, high_bits = {};

    INLINE Dequantiser(Quad<float> row_scales) {
#pragma unroll
        for (int row = 0; row < QUAD; row++) inverses[row] = 1 / row_scales[row];
    }

    // This holds for SCALING_SPAN inputs.
    template <class Memory> INLINE void read_scales(Memory details, int quad, int input) {
#pragma unroll
        for (int row = 0; row < QUAD; row++) {
            float factor = 1, offset = 0;
#ifdef SCALES
            factor = SCALES::at(details, quad, input)[row] * inverses[row];
#endif
#ifdef SUBSCALES
            factor *= SUBSCALES::at(details, quad, input)[row];
#endif
#ifdef ZERO_POINTS
            offset = factor * ((1 << (CODE_BITS - 1)) - ZERO_POINTS::at(details, quad, input)[row]);
#endif
#ifdef MINIMUMS
            offset = MINIMUMS::at(details, quad, input)[row] * inverses[row];
            offset *= SUBMINIMUMS::at(details, quad, input)[row];
            offset = factor * (1 << (CODE_BITS - 1)) - offset;
#endif
            factors[row] = pack(factor, factor), offsets[row] = pack(offset, offset);
        }
    }

    // This holds for one vector.
    template <class Memory> INLINE void read_high_bits(Memory details, int quad, unsigned input) {
#ifdef HIGH_BITS
        high_bits = HIGH_BITS::at<unsigned>(details, quad, input);
#pragma unroll
        for (int row = 0; row < QUAD; row++) high_bits[row] >>= input / 2 * (CODE_BITS - 4) % 16;
#endif
    }

    INLINE Halves weights(int row, Codes codes) const {
        Halves weights;
#pragma unroll
        for (int pair = 0; pair < VECTOR / 2; pair++) {
            const unsigned values = values_of(codes, high_bits[row], pair);
            weights.words[pair] =
                SCALING_SPAN ? fma_pairs(values, factors[row], offsets[row]) : values;
        }
        return weights;
    }
};

// Calls `visit(row, weights)` with the true weights of a vector in each row of a quad.
template <class Parameters, class Visit>
INLINE void visit_quad(const Parameters &p, int first_row, int column, Visit visit) {
    const int band = first_row / BAND, quad = first_row % BAND / QUAD;
    const int tile = column / TILE_INPUTS, input = column % TILE_INPUTS;
    const Global<Byte> details = p.details + (Index(band) * p.tiles + tile) * DETAIL_BYTES;
    const Global<Byte> codes =
        p.codes + Index(band) * p.tiles * CODE_BYTES + input % RUN / VECTOR * sizeof(Codes);
    const Quad<float> row_scales = p.row_scales.template load<Quad<float>>(first_row);
    Quad<Codes> own;
#pragma unroll
    for (int row = 0; row < QUAD; row++)
        own[row] = codes.load<Codes>(run_offset(p.tiles, tile, quad, row, input / RUN));
    Dequantiser dequantiser(row_scales);
    dequantiser.read_scales(details, quad, input);
    dequantiser.read_high_bits(details, quad, input);
#pragma unroll
    for (int row = 0; row < QUAD; row++) {
        Floats weights = widened(dequantiser.weights(row, own[row]));
#pragma unroll
        for (int i = 0; i < VECTOR; i++) weights[i] *= row_scales[row];
        visit(first_row + row, weights);
    }
}
