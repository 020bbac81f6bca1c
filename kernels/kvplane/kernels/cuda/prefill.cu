// Attention for chunks of many query rows, which costs its products on the tensor cores.
//
// A block takes one KV head and PREFILL_ROWS query rows, some for each warp, over a piece of their
// context. The warps copy the next tile of keys and values while they compute with this one.

struct PrefillWork {
    int token, table, position;  // of the chunk's first token
    int first_row, end_row;      // counted from the chunk's first
    int first_key, end_key;
    int partial, pieces;  // with several pieces, token t's result goes to partial + t * pieces
};

constexpr int WARP_ROWS = PREFILL_ROWS / (PREFILL_WARPS / SLICES);
constexpr int WARP_KEYS = PREFILL_KEYS / (PREFILL_WARPS / SLICES);
constexpr int PREFILL_VALUES = PREFILL_KEYS * ROW_BYTES;
static_assert(PREFILL_SHARED == PREFILL_ROWS * ROW_BYTES + 2 * 2 * PREFILL_VALUES);

typedef Softmax<WARP_ROWS / FRAGMENT, PREFILL_KEYS> PrefillSoftmax;

// Which of the block's rows this warp takes, and which of a tile's keys it copies.
INLINE int own_part() { return warp_id() / SLICES; }

INLINE int position_of(const Attention &p, const PrefillWork &work, unsigned row) {
    return work.position + row / p.group;
}

// This finds its work again, since the main loop has no register to spare for it.
INLINE void mask_unseen(const Attention &p, int key, PrefillSoftmax &softmax) {
    const PrefillWork work = p.work.own<PrefillWork>();
    const int first_row = work.first_row + own_part() * WARP_ROWS;
    softmax.mask([&](int row) {
        const int token = unsigned(min(first_row + row, work.end_row - 1)) / p.group;
        const int position = work.position + token;
        const int last = EXTRAS ? p.last_seen.load(work.token + token) : position;
        return Seen{last - key, unsigned(p.window + last - position)};
    });
}

// Each row has then seen one score, which weighs 1.
INLINE void start_at_sinks(const Attention &p, int first_row, PrefillSoftmax &softmax) {
    softmax.each_row([&](int m, int half) {
        const unsigned row = first_row + m * FRAGMENT + fragment_row(half);
        const float sink = sink_level(p, blockIdx.x * p.group + row % p.group);
        softmax.level[m][half] = fmaxf(sink, PrefillSoftmax::LOWEST_LEVEL);
        softmax.total[m][half] = lane_id() % 4 == 0;
    });
}

// The rows pass through the place of the warp's queries, to leave as whole vectors.
INLINE void store_rows(const Attention &p, const PrefillWork &work, PrefillSoftmax &softmax) {
    const int part = own_part();
    const unsigned tile = shared_start() + part * WARP_ROWS * ROW_BYTES;
    meet_slices();  // the queries are done with
    softmax.each_row([&](int m, int half) {
        const float inverse = __fdividef(1, softmax.total[m][half]);
        const unsigned row =
            tile + tile_offset(fragment_row(half), slice_start()) + lane_id() % 4 * 4;
#pragma unroll
        for (int vector = 0; vector < SLICE_VECTORS; vector++) {
            const float(&out)[4] = softmax.out[m][vector];
            shared<unsigned>(moved(row, m * FRAGMENT, vector)) =
                pack(out[half * 2] * inverse, out[half * 2 + 1] * inverse);
        }
    });
    __syncwarp();  // the rows are whole
    const int first_row = work.first_row + part * WARP_ROWS;
    const int vector = slice_start() + lane_id() % SLICE_VECTORS;
    const int rows = min(WARP_ROWS, work.end_row - first_row);
    const int stride = p.kv_heads * p.group * HEAD_SIZE;
    for (int row = lane_id() / SLICE_VECTORS; row < rows; row += ROWS_PER_PASS) {
        const Index out = row_index(p, work.token, first_row + row, stride);
        p.out.store(out + vector * VECTOR, shared<Halves>(tile + tile_offset(row, vector)));
    }
}

INLINE void store_partials(const Attention &p, const PrefillWork &work, PrefillSoftmax &softmax) {
    const int first_row = work.first_row + own_part() * WARP_ROWS;
    softmax.each_row([&](int m, int half) {
        const unsigned row = first_row + m * FRAGMENT + fragment_row(half);
        if (row >= work.end_row) return;
        const int head = blockIdx.x * p.group + row % p.group;
        const int of_token = work.partial + row / p.group * work.pieces;
        const int partial = of_token * p.kv_heads * p.group + head;
        // A row may see none of the piece. Its level is then -inf, which weighs nothing.
        const float total = softmax.total[m][half];
        const float inverse = total > 0 ? __fdividef(1, total) : 0;
        const int column = slice_start() * VECTOR + lane_id() % 4 * 2;
        const Global<float> means = p.partials + Index(partial) * HEAD_SIZE + column;
#pragma unroll
        for (int vector = 0; vector < SLICE_VECTORS; vector++) {
            const float(&out)[4] = softmax.out[m][vector];
            const Pair mean = {out[half * 2] * inverse, out[half * 2 + 1] * inverse};
            means.store(vector * VECTOR, mean);
        }
        if (column == 0) p.levels.store(partial, softmax.level[m][half] + log2f(total));
    });
}

INLINE void store_result(const Attention &p, PrefillSoftmax &softmax) {
    const PrefillWork work = p.work.own<PrefillWork>();  // again, as in mask_unseen
    softmax.finish(p.value_scale);
    if (work.pieces == 1) store_rows(p, work, softmax);
    else store_partials(p, work, softmax);
}

// Grid: KV heads, pieces of runs of rows.
KERNEL(PREFILL_WARPS * WARP, 2) prefill_attention(const Attention p) {
    const PrefillWork work = p.work.own<PrefillWork>();
    if (work.pieces == 0) return;  // padding
    const int part = own_part();
    const int first_key = work.first_key;
    const int end_key = work.end_key;
    const int first_row = work.first_row + part * WARP_ROWS;
    const int first_position = first_row < work.end_row ? position_of(p, work, first_row) : -1;
    const unsigned queries = shared_start() + part * WARP_ROWS * ROW_BYTES;

    const auto tile_of = [&](int key) {
        const unsigned stage = unsigned(key) / PREFILL_KEYS % 2;
        return shared_start() + PREFILL_ROWS * ROW_BYTES + stage * 2 * PREFILL_VALUES;
    };
    const auto own_keys_of = [&](int key) { return tile_of(key) + part * WARP_KEYS * ROW_BYTES; };
    const auto fetch = [&](int key) {
        const int own_key = key + part * WARP_KEYS + lane_id() % WARP_KEYS;
        const Place place = look_up(p, work.table, own_key, end_key);
        copy_keys<WARP_KEYS>(p, place, own_keys_of(key), PREFILL_VALUES);
        close_copy_group();
    };

    copy_queries<WARP_ROWS>(p, work.token, first_row, work.end_row, queries);
    fetch(first_key);

    PrefillSoftmax softmax;
    if (has_sinks(p) && work.pieces == 1) start_at_sinks(p, first_row, softmax);
    for (int key = first_key; key < end_key; key += PREFILL_KEYS) {
        await_copies<0>();
        widen_keys<WARP_KEYS>(own_keys_of(key), PREFILL_VALUES);
        __syncthreads();  // this tile is in, and the last one is done with
        if (key + PREFILL_KEYS < end_key) fetch(key + PREFILL_KEYS);
        if (first_position < 0) continue;  // the warp has no rows, and only copies
        softmax.score(queries, tile_of(key));
        const int ahead = first_position - key;  // The warp's last row is under WARP_ROWS further.
        const bool all_seen = PREFILL_KEYS - 1 <= ahead && ahead + WARP_ROWS <= p.window;
        if (!all_seen) mask_unseen(p, key, softmax);
        softmax.add_values(tile_of(key) + PREFILL_VALUES, p.scale);
    }
    store_result(p, softmax);
}
