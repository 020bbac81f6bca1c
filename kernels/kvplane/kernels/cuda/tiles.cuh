// What decode and prefill attention share: tiles in shared memory, and the online softmax.
//
// A query row is a (token, head of the group) pair, so one load of a KV head serves all the query
// heads that read it. In a fragment of 16 rows, a lane has rows lane / 4 and lane / 4 + 8, and of
// every 8 columns the two from lane % 4 * 2.
//
// A lane has no registers for the sums of a head of 512. So such a head has two slices, each with a
// warp of its own. A warp scores whole heads, but copies, sums and stores only its slice.

constexpr int FRAGMENT = 16;
constexpr int ROW_BYTES = HEAD_SIZE * sizeof(Half);
constexpr int ROW_VECTORS = HEAD_SIZE / VECTOR;
constexpr int SLICE_VECTORS = ROW_VECTORS / SLICES;
constexpr int ROWS_PER_PASS = WARP / SLICE_VECTORS;  // that a warp moves with a vector a lane

constexpr int CACHED_BYTES = FP8_KV ? 1 : sizeof(Half);  // of one number
constexpr int COPIES_PER_KEY = HEAD_SIZE / SLICES * CACHED_BYTES / sizeof(Halves);
constexpr int KEYS_PER_PASS = WARP / COPIES_PER_KEY;

INLINE int own_slice() { return threadIdx.x / WARP % SLICES; }

// The first of this warp's vectors in a row.
INLINE int slice_start() { return own_slice() * SLICE_VECTORS; }

// A barrier for the warps that have the slices of the same rows.
INLINE void meet_slices() {
    if (SLICES > 1) __syncthreads();
    else __syncwarp();
}

// A sink is one more score, with no value. If a context is in pieces, only the merge counts it.
INLINE bool has_sinks(const Attention &p) { return EXTRAS && p.sinks.given(); }
INLINE float sink_level(const Attention &p, int head) { return p.sinks.load(head) * LOG2_E; }

// A row's vectors are permuted by its number, or the 8 rows of a matrix would share their banks.
INLINE unsigned tile_offset(unsigned row, unsigned vector) {
    return row * ROW_BYTES + (vector ^ row % 8) * sizeof(Halves);
}

// An address in a tile, moved by rows and vectors whose bits its own lack. Put so, an unrolled
// loop needs a few registers for all its addresses. Tiles start at multiples of 128 bytes.
INLINE unsigned moved(unsigned address, int rows, int vectors) {
    return (address ^ (rows ^ vectors) % 8 * 16) + rows * ROW_BYTES + vectors / 8 * 128;
}

INLINE int fragment_row(int half) { return lane_id() / 4 + half * 8; }

// Where one key is. Kept in two parts, so that nothing waits for the table before the copy does.
struct Place {
    unsigned block, offset;
};

// The last key stands in for those past the end. They are masked, but a slot that was never
// written may hold a NaN, which a weight of 0 would not cancel.
INLINE Place look_up(const Attention &p, int table, int key, int end_key) {
    const unsigned position = min(key, end_key - 1), entry = position / p.block_size;
    const unsigned block = p.tables.load(table + entry * p.table_stride);
    return {block, position - entry * p.block_size};
}

// Where a key or value starts, in units of CELL numbers. In 32 bits these reach any GPU's memory.
INLINE unsigned cell_of(Place place, int page_cells, int head, int block_size) {
    return place.block * page_cells + (head * block_size + place.offset) * (HEAD_SIZE / CELL);
}

// A copy of FP8 numbers lands in one of the two vectors that they will fill as halves. If that were
// always the first, 8 lanes would share half of the banks.
INLINE bool lands_in_second() { return lane_id() % COPIES_PER_KEY / 4 % 2; }

// Where in a tile a lane's first copy of keys lands.
INLINE unsigned landing_offset() {
    const int copy = lane_id() % COPIES_PER_KEY;
    const int vector = FP8_KV ? 2 * copy + lands_in_second() : copy;
    return tile_offset(lane_id() / COPIES_PER_KEY, slice_start() + vector);
}

// The warp copies KEYS keys and values, of which lane i has looked up number i.
template <int KEYS>
INLINE void copy_keys(const Attention &p, Place place, unsigned tile, unsigned to_values) {
    const unsigned own_cell = cell_of(place, p.page_cells, blockIdx.x, p.block_size);
    const int row = lane_id() / COPIES_PER_KEY;
    const int copy = own_slice() * COPIES_PER_KEY + lane_id() % COPIES_PER_KEY;
    const Global<Byte> keys = p.keys + copy * 16, values = p.values + copy * 16;
    const unsigned landing = tile + landing_offset();
#pragma unroll
    for (int first = 0; first < KEYS; first += KEYS_PER_PASS) {
        const unsigned cell = __shfl_sync(ALL_LANES, own_cell, first + row);
        const unsigned target = moved(landing, first, 0);
        start_copy(target, rows_after<CELL * CACHED_BYTES>(keys.start, cell));
        start_copy(target + to_values, rows_after<CELL * CACHED_BYTES>(values.start, cell));
    }
}

// Once its copies are in, each lane turns the FP8 numbers that it copied into halves, in place. So
// no barrier is added, and a number is widened once however many warps multiply by it.
template <int KEYS> INLINE void widen_keys(unsigned tile, unsigned to_values) {
    if (!FP8_KV) return;
    const unsigned landing = tile + landing_offset();
    const bool in_second = lands_in_second();
    const auto widen_at = [&](unsigned landed, Halves copied) {
        const Fp8s first = {copied.words[0], copied.words[1]};
        const Fp8s second = {copied.words[2], copied.words[3]};
        shared<Halves>(landed) = as_halves(in_second ? second : first);
        shared<Halves>(moved(landed, 0, 1)) = as_halves(in_second ? first : second);
    };
#pragma unroll
    for (int first = 0; first < KEYS; first += KEYS_PER_PASS) {
        const unsigned at = moved(landing, first, 0);
        const Halves keys = shared<Halves>(at), values = shared<Halves>(at + to_values);
        widen_at(at, keys);
        widen_at(at + to_values, values);
    }
}

// Where query row `row`, counted from `token`, starts in a buffer of `stride` halves a token.
INLINE Index row_index(const Attention &p, int token, unsigned row, int stride) {
    const int head = blockIdx.x * p.group + row % p.group;
    return Index(token + row / p.group) * stride + head * HEAD_SIZE;
}

// The warp copies ROWS query rows from `first_row`. Those from `end_row` on become zeros.
template <int ROWS>
INLINE void copy_queries(const Attention &p, int token, int first_row, int end_row, unsigned tile) {
    const int vector = slice_start() + lane_id() % SLICE_VECTORS;
    for (int row = lane_id() / SLICE_VECTORS; row < ROWS; row += ROWS_PER_PASS) {
        const Index source = row_index(p, token, first_row + row, p.query_stride) + vector * VECTOR;
        const unsigned target = tile + tile_offset(row, vector);
        if (first_row + row < end_row) start_copy(target, (p.queries + source).start);
        else shared<Halves>(target) = {};
    }
}

// Consecutive keys. The last is counted from a tile's first.
struct Seen {
    int last;
    unsigned count;
};

// One warp's attention for M fragments of rows, taking KEYS keys at a time.
template <int M, int KEYS> struct Softmax {
    // Weights are 2^(score - level). Any level near the best score gives the same result, so it
    // is raised, and the sums rescaled, only when a score passes it by this much.
    static constexpr float HEADROOM = 8;
    static constexpr float LOWEST_LEVEL = -1e30f;  // finite, or a masked row would give inf - inf

    float out[M][SLICE_VECTORS][4] = {};
    float total[M][2] = {};  // of this lane's columns, until `finish`
    float level[M][2];
    float scores[M][KEYS / 8][4];

    INLINE Softmax() {
#pragma unroll
        for (int m = 0; m < M; m++) level[m][0] = level[m][1] = LOWEST_LEVEL;
    }

    INLINE void score(unsigned query_tile, unsigned key_tile) {
        const int lane = lane_id();
        const unsigned queries = query_tile + tile_offset(lane % 16, lane / 16);
        const unsigned keys = key_tile + tile_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
        each_score([](float &score, int, int, int) { score = 0; });
#pragma unroll
        for (int vector = 0; vector < ROW_VECTORS; vector += 2) {
            unsigned q[M][4], k[4];
#pragma unroll
            for (int m = 0; m < M; m++) load_matrices(q[m], moved(queries, m * FRAGMENT, vector));
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                load_matrices(k, moved(keys, n * 8, vector));
#pragma unroll
                for (int m = 0; m < M; m++) {
                    multiply_add(scores[m][n], q[m], k[0], k[1]);
                    multiply_add(scores[m][n + 1], q[m], k[2], k[3]);
                }
            }
        }
    }

    // Hides from each row all but the keys `seen_by(row)`.
    template <class SeenBy> INLINE void mask(SeenBy seen_by) {
        each_row([&](int m, int half) {
            const Seen seen = seen_by(m * FRAGMENT + fragment_row(half));
            const int last = seen.last - lane_id() % 4 * 2;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
                if (unsigned(last - (i / 2 * 8 + i % 2)) >= seen.count)
                    scores[m][i / 2][half * 2 + i % 2] = minus_infinity();
        });
    }

    INLINE void add_values(unsigned value_tile, float scale) {
        raise_levels(scale);
        each_score([&](float &score, int m, int half, int) {
            score = power_of_two(fmaf(score, scale, -level[m][half]));
            total[m][half] += score;
        });
        const int lane = lane_id();
        const unsigned values = value_tile + tile_offset(lane % 16, slice_start() + lane / 16);
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            unsigned weights[M][4], v[4];
#pragma unroll
            for (int i = 0; i < M * 4; i++) {
                const float(&four)[4] = scores[i / 4][n + i % 4 / 2];
                weights[i / 4][i % 4] = pack(four[i % 2 * 2], four[i % 2 * 2 + 1]);
            }
#pragma unroll
            for (int vector = 0; vector < SLICE_VECTORS; vector += 2) {
                load_matrices_transposed(v, moved(values, n * 8, vector));
#pragma unroll
                for (int m = 0; m < M; m++) {
                    multiply_add(out[m][vector], weights[m], v[0], v[1]);
                    multiply_add(out[m][vector + 1], weights[m], v[2], v[3]);
                }
            }
        }
    }

    INLINE void finish(float value_scale) {
        each_row([&](int m, int half) { total[m][half] = sum_over<4>(total[m][half]); });
        if (FP8_KV) each_row([&](int m, int half) { scale_row(m, half, value_scale); });
    }

    template <class Visit> static INLINE void each_row(Visit visit) {
#pragma unroll
        for (int i = 0; i < M * 2; i++) visit(i / 2, i % 2);
    }

  private:
    // The column is counted from this lane's first.
    template <class Visit> INLINE void each_score(Visit visit) {
#pragma unroll
        for (int n = 0; n < KEYS / 8; n++)
            each_row([&](int m, int half) {
                visit(scores[m][n][half * 2], m, half, n * 8);
                visit(scores[m][n][half * 2 + 1], m, half, n * 8 + 1);
            });
    }

    INLINE void scale_row(int m, int half, float factor) {
#pragma unroll
        for (int i = 0; i < SLICE_VECTORS * 2; i++) out[m][i / 2][half * 2 + i % 2] *= factor;
    }

    INLINE void raise_levels(float scale) {
        float best[M][2] = {};
        each_score([&](float &score, int m, int half, int column) {
            best[m][half] = column == 0 ? score : fmaxf(best[m][half], score);
        });
        bool passed = false;
        each_row([&](int m, int half) {
            passed |= best[m][half] * scale > level[m][half] + HEADROOM;
        });
        if (!__any_sync(ALL_LANES, passed)) return;
        each_row([&](int m, int half) {
            float raised = fmaxf(level[m][half], best[m][half] * scale);
            raised = fmaxf(raised, __shfl_xor_sync(ALL_LANES, raised, 1));
            raised = fmaxf(raised, __shfl_xor_sync(ALL_LANES, raised, 2));
            const float factor = power_of_two(level[m][half] - raised);
            level[m][half] = raised;
            total[m][half] *= factor;
            scale_row(m, half, factor);
        });
    }
};
